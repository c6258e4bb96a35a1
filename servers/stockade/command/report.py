"""The reply to a command: its output within the limit, and the key behind a failure that may be ours."""

import json
import os
import re
from collections.abc import Iterator

from stockade.calls.text import size
from stockade.calls.tool import Reply
from stockade.guards.facts import Found
from stockade.monitor.process import MAX_OUTPUT, Ended

# What programs print when they meet a guard, and the key that sets it. `.` starts a key of the program.
_SIGNS = {
    r"not a git repository": ".git",
    r"is unreachable|ENETUNREACH|name resolution|EAI_AGAIN|resolve host|Connection refused|ECONNREFUSED": ".network",
    r"MemoryError|out of memory|Cannot allocate|ENOMEM|bad_alloc|memory allocation": ".memory",
    r"No space left|ENOSPC": ".scratch",
    r"Operation not permitted|EPERM": ".unix_sockets",
    r"Resource temporarily unavailable|EAGAIN|can't start new thread": ".memory (stacks count), or limits.processes",
    r"failed to execute|bad interpreter|loading shared libraries|named 'encodings'|: not found": ".read, or .path",
}
_IN_PLACE = {
    r"Read-only file system|EROFS": ".write, or files.protect",
    r"resource busy|EBUSY|cross-device|EXDEV": "files.except, since the folders above a guarded path cannot move",
}
_IN_A_LAYER = {
    r"Read-only file system|EROFS": "files.write",
    r"cross-device|EXDEV": ".write: true, since a layer cannot rename a folder that was there before",
    r"Value too large|EOVERFLOW": ".write: true, since a layer cannot change a file of another owner or group",
    r"File too large|EFBIG|File size limit": "limits.layer_bytes",
}


def _likely_keys(output: str, found: Found, layered: bool) -> Iterator[str]:
    signs = _SIGNS | (_IN_A_LAYER if layered else _IN_PLACE)
    yield from (key for sign, key in signs.items() if re.search(sign, output, re.IGNORECASE))
    names = {os.path.basename(path) for path in found.hidden} - {".git"}
    if any(name in output for name in names) or (".env" in names and re.search(r"environ|\.env|KeyError", output)):
        yield ".reveal"


def _ends(text: str, most: int) -> str:
    if len(text) <= most:
        return text
    gap = f"\n[... {len(text) - most} or more characters left out ...]\n"
    half = max(1, (most - len(gap)) // 2)
    return text[:half] + gap + text[-half:]


def _layout(ended: Ended, stdout: str, stderr: str) -> str:
    parts = [f"Exit code: {'none' if ended.code is None else ended.code}"]
    parts += [f"{name}:\n{text}" for name, text in (("stdout", stdout), ("stderr", stderr)) if text]
    return "\n".join(parts)


def report(ended: Ended, rule: str, seconds: float, found: Found, room: int, *, as_json: bool, layered: bool) -> Reply:
    stdout = ended.stdout.text
    stderr = ended.stderr.text
    room -= 40  # for the headings
    shown = _ends(stdout, max(room // 2, room - len(stderr))), _ends(stderr, max(room // 2, room - len(stdout)))
    notices = []
    if ended.code is None and not ended.outgrew:
        limit = f"for printing over {size(MAX_OUTPUT)}" if ended.flooded else f"after {seconds:g} s ({rule}.timeout)"
        notices.append(f"{'Stopped' if ended.flooded else 'Timed out'} {limit}. The output so far is shown.")
    if shown != (stdout, stderr):
        notices.append("The middle of the output was cut (limits.output_chars).")
    if "\ufffd" in shown[0] + shown[1]:
        notices.append("Bytes that are not UTF-8 are shown as \ufffd.")
    if ended.relay_trouble:
        notices.append(f"The network relay refused: {'; '.join(ended.relay_trouble)} ({rule}.network).")
    if ended.code and (keys := list(_likely_keys("\n".join(shown), found, layered))):
        named = "; ".join(rule + key if key.startswith(".") else key for key in keys)
        notices.append(f"The sandbox may be the cause. The user can look at: {named}.")
    text = _layout(ended, *shown)
    whole = _layout(ended, stdout, stderr) if shown != (stdout, stderr) else ""
    if as_json and ended.code is not None:
        text = json.dumps({"exit_code": ended.code, "stdout": shown[0], "stderr": shown[1]}, ensure_ascii=False)
    return Reply(text, "\n".join(notices), failed=ended.code is None, whole=whole, exit_code=ended.code)
