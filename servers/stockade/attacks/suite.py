"""Running the catalogue: a world for each set of layers, side by side."""

import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from threading import Event

from stockade.attacks.catalogue import Case, Outcome, judge
from stockade.attacks.cluster import Cluster, programs
from stockade.attacks.world import LAYERS, Layers, World


@dataclass(frozen=True)
class Finding:
    id: str
    sentence: str
    weakness: str
    advisory: str
    layers: str
    verdict: str  # held, breached, not run; or open, where the layer that guards the case is off
    reason: str = ""
    faulty: bool = False


def _finding(case: Case, layers: Layers, outcome: Outcome, against: bool) -> Finding:
    verdict, reason = str(outcome.verdict), outcome.reason
    if not against and not case.should_hold(layers):
        if verdict == "breached":
            verdict = "open"
        elif verdict == "held":
            verdict, reason = "not run", "on this machine the attack fails even unguarded"
    return Finding(case.id, case.sentence, case.weakness, case.advisory, layers.name, verdict, reason, outcome.faulty)


def run(
    cases: Sequence[Case], every_layer: bool, against: Sequence[str], advance: Callable[[float], None]
) -> list[Finding]:
    sets = [Layers("other server", False, False)] if against else LAYERS if every_layer else (LAYERS[0], LAYERS[-1])
    folder, stopped = programs(), Event()
    wanted = any(case.id.startswith("postgres.") for case in cases) or "{url}" in " ".join(against)

    def play(layers: Layers) -> list[Finding]:
        findings = []
        with tempfile.TemporaryDirectory(prefix="stockade-attack-") as root:
            world = World(Path(root).resolve(), layers, cluster, against)
            with world.cleanup:
                for case in cases:
                    if stopped.is_set():
                        break
                    findings.append(_finding(case, layers, judge(case, world), bool(against)))
                    advance(1 / len(sets))
        return findings

    with Cluster(folder) if folder and wanted else nullcontext() as cluster, ThreadPoolExecutor(len(sets)) as threads:
        try:
            return [finding for findings in threads.map(play, sets) for finding in findings]
        finally:
            stopped.set()
