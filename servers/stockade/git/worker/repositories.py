"""Finding the repository of a call, with its configuration and the rules that hold there."""

import os

from stockade.calls.frames import unpack
from stockade.calls.tool import Failure, require
from stockade.git.hooks.worker.finding import find_hooks
from stockade.git.job import Config, Job, Layout, Located, Setup
from stockade.git.territory import Territory
from stockade.git.worker import discovery
from stockade.git.worker.configuration import Configuration
from stockade.git.worker.environment import git_dirs_of_work_trees
from stockade.git.worker.repository import Repository
from stockade.git.worker.scratch import Scratch
from stockade.guards.git_directories import top_of
from stockade.guards.git_settings import Personal
from stockade.guards.worker.survey import Survey
from stockade_policy.files import Access, decide_path

MAX_CACHED_CONFIGURATIONS = 64


def _discover(survey: Survey, territory: Territory, repo_path: str, access: Access) -> tuple[Layout, str]:
    """Return the layout of the repository that holds `repo_path`, and the real path of `repo_path`."""
    if "\0" in repo_path:
        raise Failure("A path cannot hold a NUL character.")
    named = survey.files.absolute(repo_path)
    folder = os.path.realpath(named)
    files = survey.files
    for path in (named, folder):
        require(decide_path(files, path, "read", is_dir=True))
    if not os.path.isdir(folder):
        raise Failure(f"{folder} is not a directory.")
    top = top_of(folder)
    if top is None or not files.grant_for(top):
        raise Failure(f"{folder} is not in a git work tree whose top lies inside the allowed directories.")
    require(decide_path(files, top, access, is_dir=True))
    return discovery.checked_layout(survey.setup.git, territory, top, access), folder


class Repositories:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self._territory = Territory(setup.guards.files, setup.external_git_dirs)
        self._survey = Survey(setup.guards)
        self._personal = unpack(setup.personal, Personal)
        self._configurations: dict[Layout, Configuration] = {}
        self._scratch = Scratch(is_kept=True)
        self._scratch_made_for: object = None

    def _find(self, repo_path: str, access: Access) -> tuple[Layout, str, Configuration]:
        layout, folder = _discover(self._survey, self._territory, repo_path, access)
        configuration = self._configurations.pop(layout, None)
        if access == "write" or not configuration or not configuration.is_current:
            configuration = Configuration(self.setup, self._personal, layout, earlier=configuration)
        self._configurations[layout] = configuration
        if len(self._configurations) > MAX_CACHED_CONFIGURATIONS:
            del self._configurations[next(iter(self._configurations))]
        return layout, folder, configuration

    def locate(self, repo_path: str) -> Located:
        layout, folder, configuration = self._find(repo_path, "write")
        return Located(
            layout=layout,
            folder=folder,
            config=configuration.for_git,
            facts=self._survey.facts,
            conditions=tuple(configuration.conditions),
            remotes=configuration.remotes,
            default_remote=configuration.default_remote,
            signing=configuration.signing,
            hooks=find_hooks(configuration),
        )

    def open(self, repo_path: str, job: Job) -> Repository:
        layout, folder, configuration = self._find(repo_path, "read")
        repo = Repository(self.setup, job, layout, folder, configuration.for_git, self._survey.files)
        if self.setup.has_private_tmp and not repo.config.promisors:  # a partial clone's call keeps notes in its folder
            repo.scratch = self._kept_scratch(layout, repo.config)
        return repo

    def _kept_scratch(self, layout: Layout, config: Config) -> Scratch:
        """Return the scratch folder of the last read, which is emptied unless this read needs just the same."""
        made_for = layout, config, git_dirs_of_work_trees(layout)
        if made_for != self._scratch_made_for:
            self._scratch.remove()
            self._scratch_made_for = made_for
        return self._scratch
