"""The limit on a reply's size. Tools cut their own replies where it makes sense; this holds even if one does not."""

import msgspec
from msgspec.structs import replace

from stockade.calls.blocks import is_binary, text_block, without_data
from stockade.calls.reply_size import Size, fitting, weight
from stockade.calls.text import encodable, lines_of
from stockade.calls.tool import Reply
from stockade.monitor.state.results import Results

MAX_NOTICE = 4000
_ADDED = 300  # what `bound` adds to a notice must not be cut the next time


def arriving(reply: Reply, size: Size) -> int:
    """The characters of the text that the client takes beside the notice."""
    if size.weight is None:
        return len(reply.text)
    beside = weight(encodable(reply.notice[: MAX_NOTICE + _ADDED])) + _ADDED
    return fitting(encodable(reply.text), max(100, size.weight - beside))


def _blocks_fit(reply: Reply, size: Size) -> bool:
    """Their names, URIs and annotations take room too."""
    shown = msgspec.json.encode([*map(without_data, reply.blocks or ()), reply.notice])
    return len(shown) <= size.weight if size.weight else len(shown.decode()) <= size.chars + MAX_NOTICE


def _joined(reply: Reply) -> Reply:
    """With its text in place of all blocks that have words."""
    binary = filter(is_binary, reply.blocks or ())
    return replace(reply, blocks=(text_block(reply.text), *binary) if reply.text else tuple(binary))


def bound(reply: Reply, size: Size, results: Results, *, keep: bool = False) -> Reply:
    """With `keep`, what is cut here can be paged through."""
    if not (reply.text.isascii() and reply.notice.isascii()):
        reply = replace(reply, text=encodable(reply.text), notice=encodable(reply.notice))
    if len(reply.notice) > MAX_NOTICE + _ADDED:
        reply = replace(reply, notice=f"{reply.notice[:MAX_NOTICE]}... (this notice is cut too)")
    if size.weight and reply.structured is not None and weight([reply.structured, reply.notice]) > size.weight:
        notice = lines_of(reply.notice, "Left out its structuredContent (limits.output_chars).")
        whole = reply.whole or lines_of(reply.text, msgspec.json.encode(reply.structured).decode())
        reply = replace(reply, structured=None, notice=notice, whole=whole)
    most = min(max(size.chars, MAX_NOTICE) if reply.failed else size.chars, arriving(reply, size))
    if len(reply.text) > most:
        whole = reply.whole or (reply.text if keep else "")
        advice = "" if whole else "Ask for less. "
        notice = f"Cut at {most} characters (limits.output_chars). {advice}{reply.notice}"
        reply = replace(reply, text=reply.text[:most], notice=notice.rstrip(), whole=whole, cut="part")
        if reply.blocks:
            reply = _joined(reply)
    elif reply.blocks and not _blocks_fit(reply, size) and (joined := _joined(reply)) != reply:
        reply = replace(joined, notice=lines_of("Its blocks were joined as text (limits.output_chars).", reply.notice))
    if reply.whole:
        handle = results.keep(reply.whole)
        rest = f'read_result with handle "{handle}" pages or searches the whole.'
        reply = replace(reply, notice=f"{reply.notice}\n{rest}".lstrip(), whole="", handle=handle)
    return reply
