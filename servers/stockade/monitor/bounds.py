"""The limit on a reply's size.

Tools cut their own replies at sensible places; this limit holds even if one does not.
"""

import msgspec
from msgspec.structs import replace

from stockade.calls.blocks import is_binary, text_block, without_data
from stockade.calls.reply_size import Size, fitting_chars, json_bytes
from stockade.calls.text import encodable, lines_of
from stockade.calls.tool import Reply
from stockade.monitor.state.results import Results

MAX_NOTICE_CHARS = 4000
_MAX_ADDED_NOTICE = 300  # room for what `bound` adds to a notice, so that bounding a reply twice does not cut it


def chars_that_fit(reply: Reply, size: Size) -> int:
    """Return how many characters of the reply's text the client accepts, once its notice is counted."""
    if size.weight is None:
        return len(reply.text)
    notice_weight = json_bytes(encodable(reply.notice[: MAX_NOTICE_CHARS + _MAX_ADDED_NOTICE])) + _MAX_ADDED_NOTICE
    return fitting_chars(encodable(reply.text), max(100, size.weight - notice_weight))


def _blocks_fit(reply: Reply, size: Size) -> bool:
    """Return whether the blocks fit, counting their names, URIs and annotations as well as their text."""
    shown = msgspec.json.encode([*map(without_data, reply.blocks or ()), reply.notice])
    return len(shown) <= size.weight if size.weight else len(shown.decode()) <= size.chars + MAX_NOTICE_CHARS


def _with_text_blocks_joined(reply: Reply) -> Reply:
    """Return the reply with one text block in place of all its blocks that are not binary."""
    binary = filter(is_binary, reply.blocks or ())
    return replace(reply, blocks=(text_block(reply.text), *binary) if reply.text else tuple(binary))


def bound(reply: Reply, size: Size, results: Results, *, keep: bool = False) -> Reply:
    """Cut the reply to `size`. With `keep`, text that is cut here is stored, for `read_result` to page through."""
    if not (reply.text.isascii() and reply.notice.isascii()):
        reply = replace(reply, text=encodable(reply.text), notice=encodable(reply.notice))
    if len(reply.notice) > MAX_NOTICE_CHARS + _MAX_ADDED_NOTICE:
        reply = replace(reply, notice=f"{reply.notice[:MAX_NOTICE_CHARS]}... (this notice is cut too)")
    if size.weight and reply.structured is not None and json_bytes([reply.structured, reply.notice]) > size.weight:
        notice = lines_of(reply.notice, "Left out its structuredContent (limits.output_chars).")
        whole = reply.whole or lines_of(reply.text, msgspec.json.encode(reply.structured).decode())
        reply = replace(reply, structured=None, notice=notice, whole=whole)
    max_chars = min(max(size.chars, MAX_NOTICE_CHARS) if reply.failed else size.chars, chars_that_fit(reply, size))
    if len(reply.text) > max_chars:
        whole = reply.whole or (reply.text if keep else "")
        advice = "" if whole else "Ask for less. "
        notice = f"Cut at {max_chars} characters (limits.output_chars). {advice}{reply.notice}"
        reply = replace(reply, text=reply.text[:max_chars], notice=notice.rstrip(), whole=whole, cut="part")
        if reply.blocks:
            reply = _with_text_blocks_joined(reply)
    elif reply.blocks and not _blocks_fit(reply, size):
        joined = _with_text_blocks_joined(reply)
        if joined != reply:
            notice = lines_of("Its blocks were joined as text (limits.output_chars).", reply.notice)
            reply = replace(joined, notice=notice)
    if reply.whole:
        handle = results.keep(reply.whole)
        rest = f'read_result with handle "{handle}" pages or searches the whole.'
        reply = replace(reply, notice=f"{reply.notice}\n{rest}".lstrip(), whole="", handle=handle)
    return reply
