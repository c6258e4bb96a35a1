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


def _words(text: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text))).lower()


def rank(definitions: Sequence[Json], query: str, most: int) -> list[Json]:
    words = [word for word in _words(query).split() if word not in _FILLER]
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
        sql = "SELECT rowid FROM tools WHERE tools MATCH ? ORDER BY bm25(tools, 4, 2, 0.5) LIMIT ?"
        found = [definitions[number] for (number,) in index.execute(sql, (" OR ".join(f'"{w}"' for w in words), most))]
    exact = [tool for tool in definitions if tool["name"].replace("-", "_") == query.strip().replace("-", "_")]
    return [*exact, *(tool for tool in found if tool not in exact)][:most]
