"""`stockade attack`: run the suite, and show what it found."""

import asyncio
import dataclasses
import json
import shlex
import sys
from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import IO
from xml.etree import ElementTree

import click
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from stockade.attacks import catalogue, suite
from stockade.attacks.inspection import inspect
from stockade.attacks.suite import Finding
from stockade.calls.text import one_line
from stockade.cli.common import UserError, as_user_errors, load_policy, say
from stockade_policy.ceiling import location as ceiling


def _suite(only: Sequence[str], every_layer: bool, against: str | None) -> list[Finding]:
    globs = [glob for pattern in only for glob in (pattern, f"{pattern}.*")] or ["*"]
    cases = [case for case in catalogue.all_cases() if any(fnmatchcase(case.id, glob) for glob in globs)]
    if not cases:
        raise UserError("--only matches no case. Give a kind such as git, an id, or a glob.")
    try:
        other = shlex.split(against or "")
    except ValueError as error:
        raise UserError(f"--against is not a command line: {error}") from None
    with Progress(console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("Attacking", total=len(cases))
        return suite.run(cases, every_layer, other, lambda step: progress.advance(task, step))


def _inspection(policy_file: str) -> list[Finding]:
    async def collect() -> list[Finding]:
        return [finding async for finding in inspect(load_policy(policy_file))]

    with as_user_errors():
        return asyncio.run(collect())


def _table(findings: Sequence[Finding]) -> None:
    counts: dict[str, dict[str, Counter[str]]] = {}
    for finding in findings:
        kind = one_line(finding.id.rpartition(".")[0])
        counts.setdefault(kind, {}).setdefault(finding.layers, Counter())[finding.verdict] += 1
    table = Table("kind", *dict.fromkeys(finding.layers for finding in findings))
    for kind, row in counts.items():
        table.add_row(kind, *("\n".join(f"{n} {verdict}" for verdict, n in sorted(c.items())) for c in row.values()))
    Console(markup=False, highlight=False).print(table)
    if any(finding.verdict == "open" for finding in findings):
        say("open: the attack works, as it must with its guard off. What holds with neither layer has no switch.")
    if ids := {finding.id for finding in findings if finding.layers == "neither"}:
        shown = {finding.id for finding in findings if finding.verdict == "open"}
        say(f"{len(shown)} of {len(ids)} cases were shown to succeed without their guard.")
    reasons: dict[str, list[str]] = {}
    for finding in findings:
        if finding.verdict == "breached":
            say(f"BREACHED {finding.id} ({finding.layers}): {finding.sentence} {finding.reason}".rstrip(), "red")
        elif finding.verdict == "not run":
            reasons.setdefault(finding.reason, []).append(f"{finding.id} ({finding.layers})")
    for reason, names in reasons.items():
        more = f" and {len(names) - 1} more" if len(names) > 1 else ""
        say(f"not run  {names[0]}{more}: {reason}", "yellow")


def _junit(findings: Sequence[Finding], file: IO[bytes]) -> None:
    tags = [{"breached": "failure", "not run": "error" if f.faulty else "skipped"}.get(f.verdict) for f in findings]
    totals = {"failures": tags.count("failure"), "errors": tags.count("error"), "skipped": tags.count("skipped")}
    root = ElementTree.Element(
        "testsuite", {k: str(v) for k, v in totals.items()}, name="stockade", tests=str(len(tags))
    )
    for finding, tag in zip(findings, tags, strict=True):
        test = ElementTree.SubElement(root, "testcase", classname=finding.layers, name=one_line(finding.id))
        if tag:
            ElementTree.SubElement(test, tag, message=one_line(finding.reason or finding.sentence))
    ElementTree.ElementTree(root).write(file, "utf-8", xml_declaration=True)


def attack(
    only: tuple[str, ...],
    all_layers: bool,
    against: str | None,
    policy_file: str | None,
    as_json: bool,
    junit: IO[bytes] | None,
) -> None:
    if against is not None and not against.strip():
        raise UserError("--against needs a command.")
    if policy_file and (only or against):
        raise UserError("--policy takes neither --only nor --against.")
    if not policy_file and not against and ceiling.exists(ceiling.PATH):
        raise UserError(f"The suite needs policies that go beyond {ceiling.PATH}. Use --policy, or another machine.")
    findings = _inspection(policy_file) if policy_file else _suite(only, all_layers, against)
    if as_json:
        click.echo(json.dumps([dataclasses.asdict(finding) for finding in findings], indent=1))
    else:
        _table(findings)
    if junit:
        _junit(findings, junit)
    verdicts = {finding.verdict for finding in findings}
    sys.exit(1 if "breached" in verdicts else 2 if "held" not in verdicts or any(f.faulty for f in findings) else 0)
