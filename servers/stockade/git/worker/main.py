"""The git worker, which has three roles: reading repositories, making a change in a layer, and landing a layer."""

import operator
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial

from msgspec import msgpack
from msgspec.structs import replace

from stockade.calls.frames import Order, unpack
from stockade.calls.text import lines_of
from stockade.calls.tool import Effect, Reply, table
from stockade.git import arguments as a
from stockade.git.hooks.steps import CHECK_COMMIT, CHECK_PUSH, CHECK_SEQUENCE, STAGE, START_MERGE
from stockade.git.hooks.worker import committing, restaging
from stockade.git.job import Job, Located, Setup
from stockade.git.remotes import local_remote
from stockade.git.remotes.worker import network
from stockade.git.tools import (
    DISCARD_LAYER,
    FETCH_OBJECTS,
    FINISH_PULL,
    LAND_LAYER,
    LOCAL_REMOTE,
    LOCATE,
    PREPARE_LAYER,
    REFRESH_INDEX,
    TOOLS,
    WARM_UP,
)
from stockade.git.worker import lfs_smudge
from stockade.git.worker.layer.landing import Lander
from stockade.git.worker.layer.running import LayeredRepository, warm_up
from stockade.git.worker.repositories import Repositories
from stockade.git.worker.repository import Repository
from stockade.git.worker.rules import Rules
from stockade.git.worker.tools import (
    checkout,
    diffs,
    history,
    merging,
    rebasing,
    refs,
    sequence,
    staging,
    stashes,
    status,
    work_trees,
)
from stockade.guards.facts import POINTERS
from stockade.guards.worker.survey import git_pointers
from stockade.worker import loop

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
    "git_reset": checkout.git_reset,
    "git_commit": staging.git_commit,
    "git_create_branch": refs.git_create_branch,
    "git_delete_branch": refs.git_delete_branch,
    "git_tag": refs.git_tag,
    "git_worktree": work_trees.git_worktree,
    "git_checkout": checkout.git_checkout,
    "git_merge": merging.git_merge,
    "git_rebase": rebasing.git_rebase,
    "git_cherry_pick": merging.git_cherry_pick,
    "git_revert": merging.git_revert,
    "git_sequence": sequence.git_sequence,
    "git_stash": stashes.git_stash,
    "git_restore": checkout.git_restore,
    "git_fetch": network.git_fetch,
    "git_pull": network.git_pull,
    "git_push": network.git_push,
    FINISH_PULL.name: rebasing.finish_pull,
    CHECK_COMMIT.name: committing.check_commit,
    CHECK_SEQUENCE.name: committing.check_sequence,
    CHECK_PUSH.name: network.check_push,
    START_MERGE.name: merging.start_merge,
    STAGE.name: restaging.stage,
    REFRESH_INDEX.name: staging.refresh_index,
}


def _wrap_handler(handler: loop.Handler) -> loop.Handler:
    """Wrap a handler, so that a change runs in its layer and a read reports any configuration that was ignored.

    A fetch or a push runs without a layer.
    """

    def served(repo: Repository, arguments: a.InRepo) -> Reply | Effect:
        if isinstance(repo, LayeredRepository):
            repo.begin()
        result = handler(repo, arguments)
        if not isinstance(result, Reply):
            if repo.job.reaches_remote:
                return result
            assert isinstance(repo, LayeredRepository)
            return partial(repo.run_effect, lfs_smudge.with_pointer_check(repo, result))
        if repo.config.notice and not repo.job.located:
            return replace(result, notice=lines_of(result.notice, repo.config.notice))
        return result

    return served


_FINDING_STEPS = (
    LOCATE.handled_by(lambda repositories, repo_path: repositories.locate(repo_path)),
    LOCAL_REMOTE.handled_by(lambda _, path: local_remote.inspect_remote(path)),
    POINTERS.handled_by(lambda repositories, _: git_pointers(repositories.setup.guards.files.roots)),
)
_LANDING_STEPS = (
    PREPARE_LAYER.handled_by(lambda lander, layer: lander.prepare(layer)),
    LAND_LAYER.handled_by(lambda lander, landing: lander.land(landing)),
    DISCARD_LAYER.handled_by(lambda lander, layer: lander.discard(layer)),
)


def start(setup: Setup) -> loop.Opener:
    decode_job = msgpack.Decoder(Job).decode
    repositories = cache(partial(Repositories, setup))
    rules = Rules(setup.guards.files)
    lander = cache(partial(Lander, setup, rules))

    def opener(order: Order) -> AbstractContextManager[object]:
        if any(step.tool.name == order.tool for step in _FINDING_STEPS):
            return nullcontext(repositories())
        if any(step.tool.name == order.tool for step in _LANDING_STEPS):
            return nullcontext(lander())
        if order.tool == WARM_UP.tool.name:
            return nullcontext(partial(warm_up, setup, rules))
        job = decode_job(order.job)
        if not job.located:
            return repositories().open(msgpack.decode(order.arguments)["repo_path"], job)
        located = unpack(job.located, Located)
        files = rules.with_facts(located.facts)
        if job.layer:
            return LayeredRepository(setup, job, located, files)
        return Repository(setup, job, located.layout, located.folder, located.config, files)

    return opener


def main() -> None:
    handlers = {name: _wrap_handler(handler) for name, handler in HANDLERS.items()}
    tools = TOOLS | table(FINISH_PULL, CHECK_COMMIT, CHECK_SEQUENCE, CHECK_PUSH, START_MERGE, STAGE, REFRESH_INDEX)
    steps = (
        *_FINDING_STEPS,
        *_LANDING_STEPS,
        WARM_UP.handled_by(operator.call),
        FETCH_OBJECTS.handled_by(network.fetch_objects),
    )
    loop.serve(Setup, start, tools=tools, handlers=handlers, steps=steps)
