"""The first property: the twins give the same replies."""

import re

_MEASURED = re.compile(
    r"""actual\ (?:time=\S+\ )?(rows=[\d.]+\ loops=\d+) | (never\ executed)
    | ((?:Rows\ Removed\ by\ [\w ]+|Actual\ Rows|Actual\ Loops)"?:\ ?[\d.]+)""",
    re.VERBOSE,
)


def _told(statement, reply):
    """Of a plan, only the measured rows count: its times, costs and buffers are known exceptions."""
    is_plan = statement.shape == "EXPLAIN" and not reply.failed
    return reply.failed, _MEASURED.findall(reply.text) if is_plan else reply.text, reply.notice, reply.file


def difference(statement, first, second):
    """What differs, or nothing."""
    if _told(statement, first) == _told(statement, second):
        return ""
    if first.failed or second.failed:
        return "the errors differ"
    if statement.shape == "EXPLAIN":
        return "the measured rows differ"
    if first.text != second.text and sorted(first.text) == sorted(second.text):
        return "the order differs"
    return "the replies differ"
