"""Ranking tools for a request, with SQLite's FTS5."""

import re
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from typing import Any

Json = dict[str, Any]

_FILLER = frozenset(
    re.findall(
        r"\w+",
        """a an and are as at be by can do does for from how i in into is it its me my of on or our please so some that
        the their them there these this to us was we were what which who with you your""",
    )
)


# Words that people use for one thing. Each adds its group's first word, in a request and in a definition alike.
_ALIKE = """
read show view see display print open get contents; create make new start open; write save store; edit change modify
update fix; delete remove erase forget drop; copy duplicate clone; move rename; search find look locate grep;
directory directories folder; size large big space; info information metadata detail when modified; run execute launch;
text code string; fetch download; repository repositories repo; issue bug ticket
"""
_MEANS: dict[str, list[str]] = {}
for _group in map(str.split, _ALIKE.split(";")):
    for _word in _group:
        _MEANS.setdefault(_word, []).append(f"like{_group[0]}")


def _words(text: str) -> str:
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower())
    meanings = (meaning for word in words for meaning in _MEANS.get(word, _MEANS.get(word.removesuffix("s"), [])))
    return " ".join((*words, *meanings))


def _covered(name: str, asked: list[str]) -> float:
    parts = re.split("[_-]", name)
    return sum(not set(_words(part).split()).isdisjoint(asked) for part in parts) / len(parts)


def rank(definitions: Sequence[Json], query: str, most: int) -> list[Json]:
    words = [word for word in dict.fromkeys(_words(query).split()) if word not in _FILLER]
    if not words:
        return list(definitions[:most])
    with closing(sqlite3.connect(":memory:")) as index:
        index.execute("CREATE VIRTUAL TABLE tools USING fts5(name, description, arguments, tokenize=porter)")
        for number, tool in enumerate(definitions):
            properties = tool["inputSchema"]["properties"].items()
            arguments = " ".join(
                f"{name} {kind.get('description', '') if isinstance(kind, dict) else ''}" for name, kind in properties
            )
            row = number, _words(tool["name"]), _words(tool["description"]), _words(arguments)
            index.execute("INSERT INTO tools (rowid, name, description, arguments) VALUES (?, ?, ?, ?)", row)
        sql = "SELECT rowid, bm25(tools, 4, 2, 0.5) FROM tools WHERE tools MATCH ?"
        scores = dict(index.execute(sql, (" OR ".join(f'"{word}"' for word in words),)).fetchall())
    # BM25 is negative, and best when lowest. It does not see how much of a name the request covers.
    best = sorted(scores, key=lambda number: scores[number] * (1 + 2 * _covered(definitions[number]["name"], words)))
    found = [definitions[number] for number in best[:most]]
    exact = [tool for tool in definitions if tool["name"].replace("-", "_") == query.strip().replace("-", "_")]
    return [*exact, *(tool for tool in found if tool not in exact)][:most]
