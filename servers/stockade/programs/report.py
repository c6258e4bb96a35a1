"""The reply to a command: its output within the limit, and how it ended."""

import json
from collections.abc import Sequence

from msgspec.structs import replace

from stockade.calls.reply_size import MAX_REPLY_CHARS
from stockade.calls.text import lines_of, size
from stockade.calls.tool import Changed, Reply
from stockade.history.steps import call_of
from stockade.monitor.sandboxes.process import MAX_OUTPUT, RunResult
from stockade.programs.hints import RunContext, hidden_login_notice, hints
from stockade.programs.terminal_output import without_escapes, without_progress
from stockade_policy.model import Limits

HINT_CHARS = 30_000  # how much of each stream is searched for hints
MAX_LOGGED_PATHS = 20  # how many changed paths the audit log gets


def _cut_middle(text: str, most: int) -> str:
    if len(text) <= most:
        return text
    gap = f"\n[... {len(text) - most} or more characters left out ...]\n"
    half = max(1, (most - len(gap)) // 2)
    return text[:half] + gap + text[-half:]


def _layout(status: str, stdout: str, stderr: str) -> str:
    return "\n".join([status, *(f"{name}:\n{text}" for name, text in (("stdout", stdout), ("stderr", stderr)) if text)])


def _why_stopped(ended: RunResult, time_limit: str, limits: Limits) -> str:
    if ended.stopped:
        return f"It was stopped: {ended.stopped}."
    if ended.outgrew:
        return f"It was stopped for writing over {size(limits.layer_bytes)} (limits.layer_bytes)."
    if ended.flooded:
        return f"Stopped for printing over {size(MAX_OUTPUT)}. The output so far is shown."
    return f"Timed out after {time_limit}. The output so far is shown."


def ending_notice(ended: RunResult, run: RunContext, time_limit: str, limits: Limits) -> str:
    notices = [_why_stopped(ended, time_limit, limits)] if ended.code is None else []
    if ended.out_of_memory:
        notices.append(
            "A process was killed, since together they ran out of memory. The user can raise `memory` for it."
        )
    if ended.code:
        output = "\n".join(_cut_middle(stream.text, HINT_CHARS) for stream in (ended.stdout, ended.stderr))
        notices += [hidden_login_notice(output, run, failed=True), *hints(without_escapes(output), run)]
    else:
        notices.append(hidden_login_notice("", run, failed=False))
    return lines_of(*notices)


def with_output(
    reply: Reply, stdout: str, stderr: str, *, as_json: bool, running: bool = False, heading: str = "", lost: int = 0
) -> Reply:
    """Return `reply` with the output, cut to fit. `lost` counts the bytes that the two streams have already dropped."""
    whole = without_escapes(stdout), without_escapes(stderr)
    stdout, stderr = whole if as_json else map(without_progress, whole)
    room = max(100, MAX_REPLY_CHARS.get() - len(heading)) - 40  # for the headings
    shown = (
        _cut_middle(stdout, max(room // 2, room - len(stderr))),
        _cut_middle(stderr, max(room // 2, room - len(stdout))),
    )
    notices = [reply.text, reply.notice]
    if shown != (stdout, stderr):
        notices.append("The middle of the output was cut (limits.output_chars).")
    if lost:
        notices.append(f"{size(lost)} in the middle of the output were not kept. A program can write a file instead.")
    if "\ufffd" in shown[0] + shown[1]:
        notices.append("Bytes that are not UTF-8 are shown as \ufffd.")
    status = "Still running" if running else f"Exit code: {'none' if reply.exit_code is None else reply.exit_code}"
    text = lines_of(heading, _layout(status, *shown))
    if as_json and not (reply.failed and reply.exit_code is None):
        text = json.dumps({"exit_code": reply.exit_code, "stdout": shown[0], "stderr": shown[1]}, ensure_ascii=False)
    return replace(
        reply,
        text=text,
        notice=lines_of(*notices),
        whole=_layout(status, *whole) if lost or shown != whole else "",
        cut="part" if lost or shown != (stdout, stderr) else "",
    )


def with_landings(reply: Reply, landings: Sequence[Reply]) -> Reply:
    """Return `reply` with the landings' notices and changes. The call has failed if the last landing has."""
    landings = [landing for landing in landings if landing != Reply()]
    changes = [landing.changed for landing in landings if landing.changed]
    changed = None
    if changes:
        paths = tuple(dict.fromkeys(path for change in changes for path in change.paths))
        changed = Changed(call_of(changes[0].change), paths[:MAX_LOGGED_PATHS], sum(change.count for change in changes))
    notices = dict.fromkeys(text for landing in landings for text in (landing.text, landing.notice))
    last = landings[-1] if landings else Reply()
    return replace(
        reply,
        notice=lines_of(*notices, reply.notice),
        failed=reply.failed or last.failed,
        denial=last.denial,
        question=last.question,
        changed=changed,
    )
