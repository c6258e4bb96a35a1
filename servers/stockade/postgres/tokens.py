"""Splits a statement into tokens, to find positions that the parse tree does not give."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

_BETWEEN_PARTS = rb"[ \t\f]*(?:--[^\n\r]*)?[\n\r](?:\s|--[^\n\r]*[\n\r])*"  # a string may go on in the next line
_ESCAPED = rb"'(?:[^'\\]|\\.|'')*+'"
_NAME_START = rb"A-Za-z_\x80-\xff"
_TOKEN = re.compile(
    rb"""(?P<blank> \s+ | --[^\n\r]* ) | (?P<comment> /\* )
    | [eE]%b(?:%b%b)* | '(?:[^']|'')*+' | (?:[uU]&)?"(?:[^"]|"")*+"(?i:\s*uescape\s*'.')?
    | (?P<tag>\$(?:[%b][\w\x80-\xff]*)?\$) .*? (?P=tag) | [%b][\w$\x80-\xff]* | \$?\d+ | ."""
    % (_ESCAPED, _BETWEEN_PARTS, _ESCAPED, _NAME_START, _NAME_START),
    re.VERBOSE | re.DOTALL,
)
_COMMENT_MARK = re.compile(rb"/\*|\*/")


class Token(NamedTuple):
    start: int  # in bytes, as the parser counts
    end: int
    text: str  # in lower case, unless it is in double quotes
    depth: int  # of brackets, not counting itself


def _scan(data: bytes) -> Iterator[Token]:
    position = depth = 0
    while found := _TOKEN.match(data, position):
        position = found.end()
        if found["comment"]:
            position = _end_of_comment(data, position)
            if position == found.end():
                yield Token(found.start(), len(data), "", depth)
                break
        elif not found["blank"]:
            text = (found[0] if found[0].startswith(b'"') else found[0].lower()).decode()
            if text in (")", "]"):
                depth -= 1
            yield Token(found.start(), position, text, depth)
            if text in ("(", "["):
                depth += 1
    yield Token(len(data), len(data), "", -1)


def _end_of_comment(data: bytes, inside: int) -> int:
    nesting = 1
    for mark in _COMMENT_MARK.finditer(data, inside):
        nesting += 1 if mark[0] == b"/*" else -1
        if not nesting:
            return mark.end()
    return inside  # the comment never ends, which the parser will report


def without_comments(text: str) -> str:
    """Replace comments with blanks, so that every other byte keeps its position."""
    data = text.encode()
    blanked = bytearray(re.sub(rb"[^\n]", b" ", data))
    for token in _scan(data):
        blanked[token.start : token.end] = data[token.start : token.end]
    return blanked.decode()


class Tokens(list[Token]):
    """A statement's tokens. The last one is empty, and marks the end. The methods return indexes into the list."""

    def __init__(self, text: str) -> None:
        super().__init__(_scan(text.encode()))

    def at(self, location: int) -> int:
        return bisect_left(self, location, key=lambda token: token.start)

    def end_of_name(self, first: int) -> int:
        """Return the last token of the dotted name that starts at `first`."""
        last = first
        while self[last + 1].text == ".":
            last += 2
        return last

    def closing(self, opening: int) -> int:
        return next(index for index in range(opening + 1, len(self)) if self[index].depth <= self[opening].depth)

    def find(self, word: str, first: int) -> int:
        """Return the next `word` within the same brackets, or else their end. After a dot, a word is only a name."""
        depth = self[first].depth
        for index in range(first, len(self)):
            token = self[index]
            if token.depth < depth or (token.depth == depth and token.text == word and self[index - 1].text != "."):
                return index
        return len(self) - 1
