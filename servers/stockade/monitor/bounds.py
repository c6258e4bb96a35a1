"""The limit on a reply's size. Tools cut their own replies where it makes sense; this holds even if one does not."""

from msgspec.structs import replace

from stockade.calls.text import encodable
from stockade.calls.tool import Reply
from stockade.monitor.results import Results

MAX_NOTICE = 4000
_ADDED = 300  # what `bound` adds to a notice must not be cut the next time


def bound(reply: Reply, most: int, results: Results) -> Reply:
    if not (reply.text.isascii() and reply.notice.isascii()):
        reply = replace(reply, text=encodable(reply.text), notice=encodable(reply.notice))
    if reply.failed:
        most = max(most, MAX_NOTICE)
    if len(reply.notice) > MAX_NOTICE + _ADDED:
        reply = replace(reply, notice=f"{reply.notice[:MAX_NOTICE]}... (this notice is cut too)")
    if len(reply.text) > most:
        advice = "" if reply.whole else "Ask for less. "
        notice = f"Cut at {most} characters (limits.output_chars). {advice}{reply.notice}"
        reply = replace(reply, text=reply.text[:most], notice=notice.rstrip())
    if reply.whole:
        rest = f'read_result with handle "{results.keep(reply.whole)}" pages or searches the whole.'
        reply = replace(reply, notice=f"{reply.notice}\n{rest}".lstrip(), whole="")
    return reply
