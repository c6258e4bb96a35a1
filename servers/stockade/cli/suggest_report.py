"""`stockade audit --suggest`: whose refusals these are, and putting the suggestions to the person."""

import os
import shlex
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import click
import msgspec

from stockade.calls.text import one_line
from stockade.calls.tool import Failure
from stockade.cli.common import UserError, load_policy, say
from stockade.monitor.audit.log import Line
from stockade.setup.adopt import backups
from stockade.setup.suggest.calls import Draft
from stockade.setup.suggest.policy_text import as_yaml, with_change
from stockade.setup.suggest.programs import hints
from stockade_policy.policy import Policy

_REVIEW = "The model chose these calls. Review each line before you add it to the policy."


@dataclass
class _Group:
    """The refusals under one policy file."""

    file: str | None  # None if the log names none
    policy: Policy | None = None
    problem: str = ""  # why the file does not load
    refusals: dict[bytes, Line] = field(default_factory=dict)  # one for each call, however often it was made

    def add(self, line: Line) -> None:
        self.refusals[msgspec.json.encode([line.tool, line.arguments, line.rule, line.reason, line.endpoints])] = line

    def latest(self, count: int) -> list[Line]:
        lines = sorted(self.refusals.values(), key=lambda line: line.time)
        return lines[-count:] if count else []


def _open_group(file: str) -> _Group:
    try:
        return _Group(file, load_policy(file))
    except UserError as error:
        return _Group(file, problem=error.message.splitlines()[0])


def _groups(refusals: Iterable[Line], given: Policy) -> dict[str | None, _Group]:
    """By the real path of the policy file."""
    groups: dict[str | None, _Group] = {None: _Group(None)}
    own = given.source and os.path.realpath(given.source)
    if own:
        groups[own] = _Group(given.source, given)
    real_paths: dict[str, str] = {}
    unnamed = []
    for line in refusals:
        if line.policy_file is msgspec.UNSET:
            unnamed.append(line)
        elif line.policy_file:
            if line.policy_file not in real_paths:
                real_paths[line.policy_file] = os.path.realpath(line.policy_file)
            real = real_paths[line.policy_file]
            if real not in groups:
                groups[real] = _open_group(line.policy_file)
            groups[real].add(line)
        elif not own:
            groups[None].add(line)
    _add_unnamed(unnamed, groups.values(), otherwise=groups[own if given.document.audit.path else None])
    return groups


def _add_unnamed(lines: list[Line], groups: Iterable[_Group], otherwise: _Group) -> None:
    """An older server's line has no `policy_file`. Its digest may match one, or the log may be the policy's own."""
    by_digest = {group.policy.digest: group for group in reversed(list(groups)) if group.policy}
    for line in lines:
        by_digest.get(line.policy, otherwise).add(line)


def _comments(notes: Iterable[str]) -> list[str]:
    return [one_line(f"# {note}") for note in dict.fromkeys(notes)]


def _left_out(group: _Group, last: int) -> list[str]:
    count = len(group.refusals)
    return [f"This covers the last {last} of {count} refused calls; -n {count} covers all."] if count > last else []


def _section(group: _Group, last: int, command: str) -> tuple[list[str], str]:
    """The comments and the YAML. Both are empty if there is nothing to say."""
    if group.problem:
        return _comments([f"Nothing is suggested for {group.file}, which does not load: {group.problem}"]), ""
    draft = Draft(group.policy)
    notes: list[str] = []
    for refusal in group.latest(last):
        for line in draft.calls(refusal):
            suggestion = draft.suggestion(line)
            draft.accept(suggestion)
            notes += [f"{note}." for note in suggestion.notes]
    notes += [*hints(draft.change), *_left_out(group, last)]
    if not notes and not draft.change:
        return [], ""
    if not group.file:
        heading = ["For servers that had no policy file, or whose lines in the log do not name it."]
    else:
        heading = [f"For {group.file}."]
        if draft.change:
            heading.append("Appending this could repeat a key. To review each change and have it put in place, run:")
            heading.append(f"  {command} --write --policy {shlex.quote(group.file)}")
    return _comments([*heading, *notes]), as_yaml(draft.change) if draft.change else ""


def _builds_on(group: _Group, file: str) -> bool:
    return bool(group.policy and os.path.realpath(file) in map(os.path.realpath, group.policy.sources))


def _nearness(group: _Group, given: Policy) -> tuple[bool, bool, float]:
    """The given policy comes first, then the project that the person is in, and then the latest refusal."""
    here = bool(group.policy and group.policy.files.grant_for(os.getcwd()))
    return group.policy is given, here, max(line.time.timestamp() for line in group.refusals.values())


def show(refusals: Iterable[Line], given: Policy, last: int, command: str) -> None:
    """Print one YAML document, which is for one policy. The changes to others follow as comments."""
    groups = _groups(refusals, given)
    unclaimed = groups.pop(None).refusals if given.source else {}
    shown = [group for group in groups.values() if group.refusals]
    if given.source:
        shown = [group for group in shown if _builds_on(group, given.source)]
    lines: list[str] = []
    has_yaml = False
    for group in sorted(shown, key=lambda group: _nearness(group, given), reverse=True):
        comments, text = _section(group, last, command)
        if comments:
            is_aside = has_yaml or (given.source and group.policy is not given)
            lines += ["", *comments, *(f"# {line}" if is_aside else line for line in text.splitlines())]
            has_yaml = has_yaml or bool(text)
    if lines:
        lines.insert(0, f"# {_REVIEW}")
    else:
        lines.append("# No refusal matches, or the policy allows those calls by now.")
    if unclaimed:
        lines.append("# Some older lines do not name their policy. To see their suggestions, leave out --policy.")
    say("\n".join(lines))


def _agrees() -> bool:
    try:
        return click.confirm("Add this?")
    except click.Abort:
        raise UserError("Nothing was written, since no answer came.") from None


def ask_and_write(refusals: Iterable[Line], policy: Policy, last: int) -> None:
    """The log is read once, so what the person is shown is what gets written."""
    file = policy.sources[0]
    group = _groups(refusals, policy)[os.path.realpath(file)]
    draft = Draft(policy)
    asked = []
    say(_REVIEW)
    for note in _left_out(group, last):
        say(note)
    for refusal in group.latest(last):
        for line in draft.calls(refusal):
            suggestion = draft.suggestion(line)
            if suggestion in asked or not (suggestion.change or suggestion.notes):
                continue
            asked.append(suggestion)
            say("\n".join(["", *_comments(f"{note}." for note in suggestion.notes)]))
            if suggestion.change:
                say(as_yaml(suggestion.change).rstrip("\n"))
                if _agrees():
                    draft.accept(suggestion)
    if not draft.change:
        return say(f"\nNothing was added to {file}.")
    try:
        old = policy.texts[file].decode()
        backup = backups.write(Path(file), old, with_change(old, draft.change), time.time_ns())
    except (Failure, OSError, UnicodeDecodeError) as error:
        problem = error.strerror if isinstance(error, OSError) else error
        raise UserError(one_line(f"{file} was not changed: {problem}. Merge these lines into it by hand.")) from None
    say(f"\nAdded to {file}, which a running server picks up. The earlier text is in {backup}.")
