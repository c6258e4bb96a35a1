"""The git worker. One that only reads finds repositories; one that changes is told all about the one that it sees."""

import os
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property

from msgspec import msgpack
from msgspec.structs import replace

from stockade.calls.arguments import Packed
from stockade.calls.frames import Request, pack, unpack
from stockade.calls.text import lines_of
from stockade.calls.tool import Effect, Reply, table
from stockade.git import arguments as a
from stockade.git import local_remote
from stockade.git.job import Job, Layout, Located, Personal, Setup
from stockade.git.territory import Territory
from stockade.git.tools import FAST_FORWARD, HOOKS, LOCAL_REMOTE, LOCATE, TOOLS
from stockade.git.worker import diffs, discovery, history, network, staging, status, worktree
from stockade.git.worker.configuration import Configuration
from stockade.git.worker.repository import Repository
from stockade.guards.facts import POINTERS, with_facts
from stockade.guards.worker.survey import Survey, git_pointers
from stockade.worker import loop
from stockade_policy.files import Access
from stockade_policy.paths import join

MAX_REMEMBERED = 64

HANDLERS: dict[str, loop.Handler] = {
    "git_status": status.git_status,
    "git_diff_unstaged": diffs.git_diff_unstaged,
    "git_diff_staged": diffs.git_diff_staged,
    "git_diff": diffs.git_diff,
    "git_log": history.git_log,
    "git_show": history.git_show,
    "git_blame": history.git_blame,
    "git_branch": history.git_branch,
    "git_add": staging.git_add,
    "git_reset": staging.git_reset,
    "git_commit": staging.git_commit,
    "git_create_branch": staging.git_create_branch,
    "git_checkout": worktree.git_checkout,
    "git_merge": worktree.git_merge,
    "git_stash": worktree.git_stash,
    "git_restore": worktree.git_restore,
    "git_fetch": network.git_fetch,
    "git_pull": network.git_fetch,
    "git_push": network.git_push,
    FAST_FORWARD.name: worktree.fast_forward,
}


class Repositories:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self._territory = Territory(setup.guards.files, setup.external_git_dirs)
        self._remembered: dict[Layout, Configuration] = {}

    @cached_property
    def _survey(self) -> Survey:
        return Survey(self.setup.guards)

    @cached_property
    def _personal(self) -> Personal:
        return unpack(self.setup.personal, Personal)

    def _find(self, asked: str, access: Access) -> tuple[Layout, str, Configuration]:
        layout, folder = discovery.find(self._survey, self._territory, asked, access)
        found = self._remembered.pop(layout, None)
        if access == "write" or not found or not found.current:
            found = Configuration(self.setup, self._personal, layout)
        self._remembered[layout] = found
        if len(self._remembered) > MAX_REMEMBERED:
            del self._remembered[next(iter(self._remembered))]
        return layout, folder, found

    def locate(self, arguments: Packed) -> Reply:
        layout, folder, found = self._find(unpack(arguments.data, str), "write")
        names = dict.fromkeys(name for names in HOOKS.values() for name in names)
        located = Located(
            layout=layout,
            folder=folder,
            config=found.for_git,
            facts=self._survey.facts,
            conditions=tuple(found.conditions),
            remotes=found.remotes,
            default_remote=found.default_remote,
            signing=found.signing,
            hooks_folder=found.hooks_folder,
            hooks=tuple(name for name in names if os.access(join(found.hooks_folder, name), os.X_OK)),
        )
        return Reply(data=pack(located))

    def open(self, asked: str, job: Job) -> Repository:
        if job.located:
            located = unpack(job.located, Located)
            files = with_facts(self.setup.guards.files, located.facts)
            return Repository(self.setup, job, located.layout, located.folder, located.config, files)
        layout, folder, found = self._find(asked, "read")
        return Repository(self.setup, job, layout, folder, found.for_git, self._survey.files)


def _noting_configuration(handler: loop.Handler) -> loop.Handler:
    def noting(repo: Repository, arguments: a.InRepo) -> Reply | Effect:
        result = handler(repo, arguments)
        if isinstance(result, Reply) and repo.config.notice and not repo.job.located:
            return replace(result, notice=lines_of(result.notice, repo.config.notice))
        return result

    return noting


_STEPS: dict[str, loop.Handler] = {
    LOCATE.name: Repositories.locate,
    LOCAL_REMOTE.name: lambda _, arguments: Reply(data=pack(local_remote.look_at(unpack(arguments.data, str)))),
    POINTERS.name: lambda repositories, _: git_pointers(repositories.setup.guards.files.roots),
}


def start(setup: Setup) -> loop.Opener:
    repositories = Repositories(setup)
    decode_job = msgpack.Decoder(Job).decode

    def opener(request: Request) -> AbstractContextManager[object]:
        if request.tool in _STEPS:
            return nullcontext(repositories)
        return repositories.open(msgpack.decode(request.arguments)["repo_path"], decode_job(request.job))

    return opener


def main() -> None:
    handlers = {name: _noting_configuration(handler) for name, handler in HANDLERS.items()}
    loop.serve(TOOLS | table(FAST_FORWARD, LOCATE, LOCAL_REMOTE, POINTERS), handlers | _STEPS, Setup, start)
