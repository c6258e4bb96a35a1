"""Finding the repository of a call, with its configuration and the rules that hold there."""

import os

from stockade.calls.frames import unpack
from stockade.calls.tool import Failure, require
from stockade.git.hooks.worker.finding import find_hooks
from stockade.git.job import Job, Layout, Located, Setup
from stockade.git.territory import Territory
from stockade.git.worker import discovery
from stockade.git.worker.configuration import Configuration
from stockade.git.worker.repository import Repository
from stockade.guards.git_directories import top_of
from stockade.guards.git_settings import Personal
from stockade.guards.worker.survey import Survey
from stockade_policy.files import Access, decide_path

MAX_REMEMBERED = 64


def _discover(survey: Survey, territory: Territory, asked: str, access: Access) -> tuple[Layout, str]:
    """The repository around `asked`, and the real path of `asked`."""
    if "\0" in asked:
        raise Failure("A path cannot hold a NUL character.")
    named = survey.files.absolute(asked)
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
    return discovery.inspect(survey.setup.git, territory, top, access), folder


class Repositories:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self._territory = Territory(setup.guards.files, setup.external_git_dirs)
        self._survey = Survey(setup.guards)
        self._personal = unpack(setup.personal, Personal)
        self._remembered: dict[Layout, Configuration] = {}

    def _find(self, asked: str, access: Access) -> tuple[Layout, str, Configuration]:
        layout, folder = _discover(self._survey, self._territory, asked, access)
        found = self._remembered.pop(layout, None)
        if access == "write" or not found or not found.current:
            found = Configuration(self.setup, self._personal, layout)
        self._remembered[layout] = found
        if len(self._remembered) > MAX_REMEMBERED:
            del self._remembered[next(iter(self._remembered))]
        return layout, folder, found

    def locate(self, repo_path: str) -> Located:
        layout, folder, found = self._find(repo_path, "write")
        return Located(
            layout=layout,
            folder=folder,
            config=found.for_git,
            facts=self._survey.facts,
            conditions=tuple(found.conditions),
            remotes=found.remotes,
            default_remote=found.default_remote,
            signing=found.signing,
            hooks=find_hooks(found),
        )

    def open(self, asked: str, job: Job) -> Repository:
        layout, folder, found = self._find(asked, "read")
        return Repository(self.setup, job, layout, folder, found.for_git, self._survey.files)
