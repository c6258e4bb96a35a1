"""The worker around a hook. Besides what any staged program needs, it builds and collects the stand-in repository."""

from functools import partial

from stockade.calls.arguments import Packed
from stockade.calls.frames import pack, unpack
from stockade.calls.tool import Reply, table
from stockade.git.hooks.steps import BUILD, COLLECT, REMOVE, Left, StandIn
from stockade.git.hooks.worker import building, collecting
from stockade.git.job import Config, Job, Layout, Settings, Setup
from stockade.git.worker.repository import Repository
from stockade.guards.facts import with_facts
from stockade.history.steps import HistorySetup
from stockade.history.worker import disk
from stockade.programs.worker import main as changes
from stockade_policy.model import Limits


def _repository(
    context: changes.Context, stand_in: StandIn, layout: Layout, settings: Settings, env: dict[str, str]
) -> Repository:
    guards = context.survey.setup
    setup = Setup(guards, HistorySetup("", (), None), Limits(), (), {}, b"")
    files = with_facts(guards.files, stand_in.located.facts)
    return Repository(setup, Job(env=env), layout, layout.top, Config(settings), files)


def build(context: changes.Context, arguments: Packed) -> Reply:
    stand_in = unpack(arguments.data, StandIn)
    layout = stand_in.located.layout
    opened = partial(_repository, context, stand_in, layout, building.for_reading(stand_in.located.config))
    with opened({}) as real, opened(building.writer_env(layout, stand_in.place)) as writer:
        return Reply(data=pack(building.build(real, writer, stand_in)))


def collect(context: changes.Context, arguments: Packed) -> Reply:
    stand_in = unpack(arguments.data, StandIn)

    def opened(git_dir: str, index: str) -> Repository:
        layout = Layout(git_dir, git_dir, git_dir)
        return _repository(context, stand_in, layout, building.settings_of(stand_in), {"GIT_INDEX_FILE": index})

    return Reply(data=pack(collecting.collect(stand_in, opened)))


def remove(context: changes.Context, arguments: Packed) -> Reply:
    disk.remove(unpack(arguments.data, StandIn).place)
    return Reply(data=pack(Left()))


def main() -> None:
    handlers = {BUILD.name: build, COLLECT.name: collect, REMOVE.name: remove}
    changes.main(changes.STEPS | table(BUILD, COLLECT, REMOVE), changes.HANDLERS | handlers)
