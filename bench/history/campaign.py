"""One episode from its seed, in a world of its own."""

import tempfile
import traceback
from collections import Counter
from dataclasses import dataclass

from history import killing, privileges
from history.episode import Broken
from history.exact import Exact
from history.kept import Kept
from history.never_stuck import NeverStuck
from history.state import blob_id
from history.world import LAYOUTS, World
from promise.world import remove
from stockade.attacks.session import Silent

PROMISES = {episode.name: episode for episode in (Exact, Kept, NeverStuck)}


@dataclass
class Report:
    seed: int
    promise: str
    steps: int
    tally: Counter
    log: list
    finding: tuple  # empty if the promise held

    @property
    def signature(self):
        return f"{self.promise}: {self.finding[0]}"

    def __str__(self):
        lines = [f"Seed {self.seed}, {self.promise}:", *self.log]
        return "\n".join(lines + [f"BROKEN {str(part)[:2000]}" for part in self.finding])


def promise_of(seed):
    return list(PROMISES)[seed % len(PROMISES)]


def run(seed, stockade, without):
    privileges.adopt_orphans()
    episode = PROMISES[promise_of(seed)](seed, without)
    layout = LAYOUTS[seed // len(PROMISES) % len(LAYOUTS)]
    settings = episode.history_settings()
    episode.log.append(f"on {layout}, with history: {settings}")
    world = World(tempfile.mkdtemp(prefix="history-"), stockade, layout, settings)
    finding = ()
    try:
        with world.resources:
            world.open()
            episode.run(world)
    except Broken as broken:
        finding = broken.args
    except Silent as error:
        finding = "the server did not answer", str(error)
    except Exception as error:  # it counts as a finding, and the long run goes on
        finding = f"the test raised {type(error).__name__}", traceback.format_exc()
    finally:
        killing.end_orphans()
        _remove(world.root)
        blob_id.cache_clear()
    return Report(seed, episode.name, max(episode.steps, 1), episode.tally, episode.log, tuple(map(str, finding)))


def _remove(root):
    privileges.take_ownership(root)
    remove(root)
