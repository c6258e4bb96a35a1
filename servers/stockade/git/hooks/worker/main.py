"""The worker around a hook. Besides what any staged program needs, it builds and collects the stand-in repository."""

from functools import partial

from stockade.git.hooks.steps import BUILD, COLLECT, REMOVE, Left, StandIn
from stockade.git.hooks.worker import building, collecting
from stockade.git.job import Config, Job, Layout, Setup
from stockade.git.worker.repository import Repository
from stockade.guards.facts import with_facts
from stockade.guards.git_config import Settings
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


def build(context: changes.Context, stand_in: StandIn) -> str:
    layout = stand_in.located.layout
    opened = partial(_repository, context, stand_in, layout, building.for_reading(stand_in.located.config))
    with opened({}) as real, opened(building.writer_env(layout, stand_in.place)) as writer:
        return building.build(real, writer, stand_in)


def collect(context: changes.Context, stand_in: StandIn) -> Left:

    def opened(git_dir: str, index: str) -> Repository:
        layout = Layout(git_dir, git_dir, git_dir)
        return _repository(context, stand_in, layout, building.settings_of(stand_in), {"GIT_INDEX_FILE": index})

    return collecting.collect(stand_in, opened)


def remove(context: changes.Context, stand_in: StandIn) -> Left:
    disk.remove(stand_in.place)
    return Left()


def main() -> None:
    changes.main(BUILD.handled_by(build), COLLECT.handled_by(collect), REMOVE.handled_by(remove))
