"""The worker that runs before and after a hook. It is a program's worker that also builds and collects stand-ins."""

from functools import partial

from stockade.git.hooks.steps import BUILD, COLLECT, REMOVE, HookChanges, StandIn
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
    open_repository = partial(_repository, context, stand_in, layout, building.reader_settings(stand_in.located.config))
    with open_repository({}) as real, open_repository(building.writer_env(layout, stand_in.place)) as writer:
        return building.build(real, writer, stand_in)


def collect(context: changes.Context, stand_in: StandIn) -> HookChanges:

    def opened(git_dir: str, index: str) -> Repository:
        layout = Layout(git_dir, git_dir, git_dir)
        return _repository(context, stand_in, layout, building.settings_of(stand_in), {"GIT_INDEX_FILE": index})

    return collecting.collect(stand_in, opened)


def remove(context: changes.Context, stand_in: StandIn) -> HookChanges:
    disk.remove(stand_in.place)
    return HookChanges()


def main() -> None:
    changes.main(BUILD.handled_by(build), COLLECT.handled_by(collect), REMOVE.handled_by(remove))
