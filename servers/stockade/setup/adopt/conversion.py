"""What an entry becomes."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import NamedTuple

from stockade.setup.adopt.entry import Entry


class Trial(NamedTuple):
    """A harmless call that shows that the new entry works."""

    tool: str
    arguments: dict[str, str]
    expected: str = ""  # in its reply


@dataclass
class Preparation:
    """What must exist on the disk before the new entry starts."""

    folders: list[Path] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    moves: dict[Path, Path] = field(default_factory=dict)  # each leaves a link behind


@dataclass
class Conversion:
    arguments: list[str]  # after `stockade`
    policy: str = ""
    env: dict[str, str] = field(default_factory=dict)
    trial: Trial | None = None
    notes: list[str] = field(default_factory=list)  # what the person should know
    preparation: Preparation = field(default_factory=Preparation)

    def variables(self, entry: Entry) -> dict[str, str]:
        """Those that reach Stockade. Of a host's entry, only the database's mean anything on Linux."""
        if not entry.host:
            return entry.env | self.env
        is_database = self.arguments == ["postgres"]
        return {name: value for name, value in entry.env.items() if is_database and name.startswith("PG")} | self.env


def listed(values: Iterable[str]) -> str:
    return json.dumps(list(dict.fromkeys(values)), ensure_ascii=False)


def values_of(words: list[str], *options: str) -> Iterator[str]:
    for word, following in zip_longest(words, words[1:], fillvalue=""):
        short = len(word) > 2 and word[:2] in options  # -rPATH
        name, joined, value = (word[:2], "=", word[2:].removeprefix("=")) if short else word.partition("=")
        if name in options:
            yield value if joined else following
