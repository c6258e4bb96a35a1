"""Time every tool and every command beside its peer: the reference server, or else the bare tool.

The figure is the ratio of the medians, so lower is better. The sandbox, the audit log and the history are on, and only
the rate limit is lifted. The rows are in bench/speed_rows. It needs Node.js, ripgrep and PostgreSQL.

It exits with 1 if a call failed. A missed target does not count, since that depends on the machine.
"""

import argparse
import json
import statistics
import sys
import time
from dataclasses import asdict, dataclass, replace
from fnmatch import fnmatchcase
from itertools import groupby, product
from pathlib import Path

from speed_rows import ROWS
from speed_rows.model.row import SCALES, TRANSPORTS
from speed_rows.model.side import Side

SECONDS_FOR_A_ROW = 0.3
SECONDS_FOR_A_ROW_WITH_A_TARGET = 1.5
BACK_TO_BACK = ":back_to_back"
# The rows of docs/performance.md.
HEADLINE = {row.name for row in ROWS if row.target or row.target_against_before} | {
    "search_files", "directory_tree", "git_status", "git_diff_unstaged", "export_query:csv",
    "run_command:no_overlay", "run_command:background", "wrapped:call", "serve",
}  # fmt: skip


@dataclass
class Result:
    name: str
    size: str
    transport: str
    against: str
    unit: str
    ours: float
    peer: float
    ratio: float
    samples: int
    target: float | None

    def line(self):
        verdict = f"target {self.target:g} {'met' if self.ratio <= self.target else 'MISSED'}" if self.target else ""
        figures = f"{self.ratio:7.2f} {self.ours:9.2f} /{self.peer:8.2f} {self.unit}"
        return f"{self.name:<47} {self.size:<5} {self.transport:<5} {figures}  {self.against:<24} {verdict}".rstrip()


def take_turn(row, work, side):
    """The figures of one side's calls. Preparation counts as a part of the pause."""
    figures = []
    replied = 0
    for _ in range(row.pace.uncounted + row.pace.counted):
        side.number += 1
        for step in row.prepare:
            step(side)
        if (rest := replied + row.pace.pause - time.perf_counter()) > 0:
            time.sleep(rest)
        figures.append(work(side))
        replied = time.perf_counter()
    return figures[row.pace.uncounted :]


def sample(row, ours, peer, rounds):
    """The figures of both sides. Taking turns spreads the machine's noise over both."""

    def one_round():
        return take_turn(row, row.ours, ours), take_turn(row, row.peer, peer)

    for side, step in product((ours, peer), row.setup):
        step(side)
    if row.pace.warms_up:
        one_round()
    seconds = SECONDS_FOR_A_ROW_WITH_A_TARGET if row.target else SECONDS_FOR_A_ROW
    deadline = time.monotonic() + seconds
    taken = [one_round() for _ in range(rounds or row.pace.rounds)]
    while not rounds and time.monotonic() < deadline:
        taken.append(one_round())
    warm = taken[len(taken) // 5 :]  # Node.js needs some calls to compile its hot code
    return [[figure for turn in turns for figure in turn] for turns in zip(*warm, strict=True)]


def measure(row, ours, peer, rounds):
    our_figures, peer_figures = sample(row, ours, peer, rounds)
    mine, theirs = statistics.median(our_figures), statistics.median(peer_figures)
    against = "the earlier version" if row.is_against_itself else row.peer.label
    where = (row.name, ours.size, ours.transport, against, row.ours.unit)
    return Result(*where, mine, theirs, mine / theirs, len(our_figures), row.target)


def rows_for(size, transport, options):
    """The chosen rows, with the peers and the targets that hold here."""
    for row in ROWS:
        if not any(fnmatchcase(row.name, glob) for glob in options.globs):
            continue
        if options.headline and row.name.removesuffix(BACK_TO_BACK) not in HEADLINE:
            continue
        if size not in row.world.sizes or transport not in row.transports:
            continue
        if options.before and (row.target_against_before or options.all_against_before):
            row = replace(row, peer=row.ours, target=row.target_against_before)
        has_targets = size == "usual" and transport == row.transports[0]
        yield row if has_targets else replace(row, target=None)


def run(rows, size, transport, options, results, failures):
    """Rows that follow each other in one world share its twins and their servers."""
    for (world, is_against_itself), group in groupby(rows, lambda row: (row.world, row.is_against_itself)):
        earlier = {"stockade": options.before} if is_against_itself else {"is_stockade": False}
        with Side(world, size, transport) as ours, Side(world, size, transport, **earlier) as peer:
            for row in group:
                try:
                    results.append(measure(row, ours, peer, options.rounds))
                    print(results[-1].line(), file=sys.stderr)
                except Exception as error:
                    failures.append(f"FAILED {row.name}, {size}, {transport}: {type(error).__name__}: {error}")
                    print(failures[-1], file=sys.stderr)
                    ours.stop_server()
                    peer.stop_server()


def column_of(result):
    """Its heading in the table, or "" for a measurement that differs from the usual one in several ways."""
    ways = {
        "back to back": result.name.endswith(BACK_TO_BACK),
        "ten times the size": result.size == "large",
        "over HTTP": result.transport == "http",
    }
    headings = [heading for heading, differs in ways.items() if differs] or ["ratio"]
    return headings[0] if len(headings) == 1 else ""


def markdown(results):
    """A line for each row. Its first measurement is given in full, and the others as ratios."""
    columns = list(dict.fromkeys(filter(None, map(column_of, results))))
    by_name = {}
    for result in results:
        by_name.setdefault(result.name.removesuffix(BACK_TO_BACK), {}).setdefault(column_of(result), result)
    lines = [["work", "against", "ours", "theirs", *columns], ["---"] * (4 + len(columns))]
    for name, own in by_name.items():
        first = next(iter(own.values()))
        figures = [f"{figure:,.{2 if figure < 10 else 0}f} {first.unit}" for figure in (first.ours, first.peer)]
        ratios = [f"{own[column].ratio:.2f}" if column in own else "" for column in columns]
        lines.append([f"`{name}`", first.against, *figures, *ratios])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("globs", nargs="*", default=["*"], metavar="GLOB", help="names of rows; by default, all")
    add("--size", choices=[*SCALES, "both"], default="usual", help="2,300 files, or ten times that")
    add("--transport", choices=[*TRANSPORTS, "both"], default="stdio", help="ours; the references speak only stdio")
    add("--rounds", type=int, help="turns for each side; by default, as many as fit into a second or two")
    add("--before", type=Path, metavar="OTHER/bin/stockade", help="the peer of changes, undo, run and doctor")
    add("--all-against-before", action="store_true", help="make that version the peer of every row")
    add("--headline", action="store_true", help="only the rows of docs/performance.md")
    add("--markdown", action="store_true", help="also print the results as a table")
    add("--json", type=Path, metavar="FILE", help="also write the results there")
    add("--list", action="store_true", help="only print the names of the chosen rows")
    options = parser.parse_args()
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.all_against_before and not options.before:
        parser.error("--all-against-before needs --before")
    if options.before:
        options.before = options.before.absolute()
        if not options.before.is_file():
            parser.error(f"there is no {options.before}")
    return options


def main():
    options = parse_options()
    sizes = SCALES if options.size == "both" else [options.size]
    transports = TRANSPORTS if options.transport == "both" else [options.transport]
    plan = {setting: list(rows_for(*setting, options)) for setting in product(sizes, transports)}
    names = dict.fromkeys(row.name for rows in plan.values() for row in rows)
    for glob in options.globs:
        if not any(fnmatchcase(name, glob) for name in names):
            sys.exit(f"No row matches {glob} at this size and transport. See --list.")
    if options.list:
        print(*names, sep="\n")
        return
    results, failures = [], []
    for (size, transport), rows in plan.items():
        run(rows, size, transport, options, results, failures)
    if options.json:
        options.json.write_text(json.dumps([asdict(result) for result in results], indent=1) + "\n")
    if options.markdown:
        print(markdown(results))
    print("\nWorst first:")
    for result in sorted(results, key=lambda result: -result.ratio):
        print(result.line())
    if failures:
        sys.exit("\n".join(failures))


if __name__ == "__main__":
    main()
