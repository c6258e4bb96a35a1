"""Landing what a program wrote into its layer, and telling the model how that went."""

from collections import Counter
from pathlib import Path

from msgspec import Struct

from stockade.calls.frames import pack, unpack
from stockade.calls.text import lines_of, size, some_of
from stockade.calls.tool import Denied, Failure, Reply
from stockade.guards.facts import Facts, with_facts
from stockade.guards.worker.survey import Survey
from stockade.history.steps import Layer, LayerLanding
from stockade.history.worker import layer as layers
from stockade.history.worker.authorship import Authorship
from stockade.history.worker.entries import Entry, describe, display_path, in_order
from stockade.history.worker.judge import Judge
from stockade.history.worker.landing import Landing, lacking_notice
from stockade.history.worker.places import place_finder
from stockade.history.worker.store import History
from stockade.programs.steps import unpack_rules
from stockade_policy.files import Files


class Verdict(Struct):
    entries: dict[str, list[Entry]]  # by grant
    dropped: dict[str, str]
    conflicts: list[str]
    in_use: list[str]


def _judge(survey: Survey, files: Files, request: LayerLanding) -> Verdict:
    def rules() -> Files:
        facts = Facts()
        facts.add(survey.facts)  # the person may have set something up meanwhile
        facts.add(request.facts)
        return with_facts(files, facts)

    judge = Judge(rules, request.layer, by_content=bool(request.hook))
    entries = {}
    for root, upper in layers.uppers(request.layer).items():
        judge.entries = []
        judge.judge(root, upper)
        if judge.entries:
            entries[root] = in_order(judge.entries)
    new = {entry.after.inode: entry.after for own in entries.values() for entry in own if entry.after}
    if sum(max(layers.BLOCK, state.used) for state in new.values()) > request.most_bytes:
        limit = f"{size(request.most_bytes)} (limits.layer_bytes)"
        raise Failure(f"Nothing that the program wrote was kept: it is over {limit}.")
    return Verdict(entries, judge.dropped, judge.conflicts, judge.in_use)


def land(survey: Survey, history: History, request: LayerLanding) -> Reply:
    """Judge and land the layer. If the person must be asked, the layer stays, and this is called again afterwards."""
    saved = Path(request.layer.folder, "verdict.json")  # judging changes the layer, so it is done once
    files = unpack_rules(request.files, survey.setup.files)
    try:
        verdict = unpack(saved.read_bytes(), Verdict) if saved.exists() else _judge(survey, files, request)
        try:
            reply = _land(history, files, request, verdict)
        except Denied:
            saved.write_bytes(pack(verdict))
            raise
    except OSError as error:
        raise Failure(f"Nothing that the program wrote was kept: {error.strerror}.") from None
    return reply


def _land(history: History, files: Files, request: LayerLanding, verdict: Verdict) -> Reply:
    if not verdict.entries and not verdict.dropped and not verdict.conflicts and not verdict.in_use:
        return Reply()
    start = files.roots[0]
    if not verdict.entries:
        return Reply(notice=_not_landed(verdict, [], start))
    uppers = layers.uppers(request.layer)
    entries = [entry for own in verdict.entries.values() for entry in own]
    authorship = Authorship(files)
    with Landing(history, request.approval, lenient=True, by_program=True, authorship=authorship) as landing:
        entries = landing.prepare(entries, place_finder(uppers))
        mirrors: dict[str, str] = {}
        for root, own in verdict.entries.items():
            mirrors |= landing.bring_all(uppers[root], root, own)
        landed = landing.land(entries, mirrors)
    items = sorted(landed.items, key=lambda item: item.path.count("/"))  # a lock file before the files of a package
    done = some_of(describe(item, start) for item in items)
    who = f"The {request.hook} hook" if request.hook else "The program"
    notices = [f"{who} {done}." if done else "", _not_landed(verdict, list(landed.skipped), start)]
    notices += [lacking_notice(landed.lacking), landed.notice]
    return Reply(notice=lines_of(*notices), changed=landed.changed)


def _not_landed(verdict: Verdict, skipped: list[str], start: str) -> str:
    lines = []
    if verdict.dropped:
        names = some_of(f"{display_path(path, start)} ({why})" for path, why in sorted(verdict.dropped.items()))
        lines.append(f"Its changes to these were dropped: {names}.")
    if conflicts := sorted({*verdict.conflicts, *skipped}):
        names = some_of(display_path(path, start) for path in conflicts)
        lines.append(f"These were changed by someone else while it ran, and keep that version: {names}.")
    if verdict.in_use:
        names = some_of(display_path(path, start) for path in sorted(verdict.in_use))
        advice = "To let a program change such a file in place, the user can list it under `shared` in its rule."
        lines.append(f"These were left as they are, since another process is writing to them: {names}. {advice}")
    return lines_of(*lines)


def changed_names(layer: Layer) -> list[str]:
    return names_for_reply(layer, layers.changed_paths(layer))


def names_for_reply(layer: Layer, written: list[str]) -> list[str]:
    """Return the paths as short names. Several paths under one top folder are replaced by their count."""
    start = next(iter(layer.grants), "/")
    names = [display_path(path, start)[:200] for path in written]
    tops = [name.partition("/")[0] for name in names]
    counts = Counter(tops)
    grouped = (
        f"{counts[top]} in {top}/" if top and counts[top] > 1 else name for name, top in zip(names, tops, strict=True)
    )
    return list(dict.fromkeys(grouped))[:1000]
