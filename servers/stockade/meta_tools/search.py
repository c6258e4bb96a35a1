"""Ranking tools for a request, with SQLite's FTS5."""

import re
import sqlite3
import threading
import weakref
from collections.abc import Sequence
from typing import Any

Json = dict[str, Any]

_STOP_WORDS = frozenset(
    re.findall(
        r"\w+",
        """a an and are as at be by can do does for from how i in into is it its me my of on or our please so some that
        the their them there these this to us was we were what which who with you your""",
    )
)

# Words that people use for one thing. Each gets its group's tag, in a request and in a definition alike.
_SYNONYMS = (
    "read show view see display print open get contents",
    "create make new start open",
    "write save store",
    "edit change modify update fix",
    "delete remove erase forget drop",
    "copy duplicate clone",
    "move rename",
    "search find look locate grep",
    "directory directories folder",
    "size large big space",
    "info information metadata detail when modified",
    "run execute launch",
    "text code string",
    "fetch download",
    "repository repositories repo",
    "issue bug ticket",
)


def _tags_by_word() -> dict[str, list[str]]:
    tags: dict[str, list[str]] = {}
    for group in _SYNONYMS:
        words = group.split()
        for word in words:
            tags.setdefault(word, []).append(f"like{words[0]}")
    return tags


_TAGS = _tags_by_word()


def _terms(text: str) -> list[str]:
    """The words of the text, with camelCase and snake_case split, and then their synonym tags."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text)
    words = re.findall(r"[^\W_]+", spaced.lower())
    tags: list[str] = []
    for word in words:
        known_form = word if word in _TAGS else word.removesuffix("s")
        tags += _TAGS.get(known_form, [])
    return words + tags


def _arguments_text(tool: Json) -> str:
    texts = []
    for name, kind in tool["inputSchema"]["properties"].items():
        description = kind.get("description", "") if isinstance(kind, dict) else ""
        texts.append(f"{name} {description}")
    return " ".join(texts)


class Index:
    """The definitions of some tools, ready to be searched from any thread."""

    def __init__(self, definitions: Sequence[Json]) -> None:
        self._definitions = definitions
        self._lock = threading.Lock()
        self._database = sqlite3.connect(":memory:", check_same_thread=False)
        weakref.finalize(self, self._database.close)
        self._database.execute("CREATE VIRTUAL TABLE tools USING fts5(name, description, arguments, tokenize=porter)")
        insert = "INSERT INTO tools (rowid, name, description, arguments) VALUES (?, ?, ?, ?)"
        for number, tool in enumerate(definitions):
            columns = [" ".join(_terms(text)) for text in (tool["name"], tool["description"], _arguments_text(tool))]
            self._database.execute(insert, (number, *columns))
        self._database.commit()
        # For each tool, the terms of each word of its name.
        self._names = [[set(_terms(word)) for word in re.split("[_-]", tool["name"])] for tool in definitions]

    def rank(self, query: str, most: int) -> list[Json]:
        definitions = self._definitions
        terms = [term for term in dict.fromkeys(_terms(query)) if term not in _STOP_WORDS]
        if not terms:
            return list(definitions[:most])
        scores = self._bm25(terms)
        for number in scores:  # BM25 does not see how much of a name the request covers
            scores[number] *= 1 + 2 * self._name_coverage(number, terms)
        best = sorted(scores, key=lambda number: scores[number])[:most]

        asked_name = query.strip().replace("-", "_")
        exact = [tool for tool in definitions if tool["name"].replace("-", "_") == asked_name]
        others = [definitions[number] for number in best if definitions[number] not in exact]
        return (exact + others)[:most]

    def _bm25(self, terms: list[str]) -> dict[int, float]:
        """Return the score of each tool that matches, by its position. A score is negative, and best when lowest."""
        select = "SELECT rowid, bm25(tools, 4, 2, 0.5) FROM tools WHERE tools MATCH ?"
        any_term = " OR ".join(f'"{term}"' for term in terms)
        with self._lock:
            return dict(self._database.execute(select, (any_term,)).fetchall())

    def _name_coverage(self, number: int, terms: list[str]) -> float:
        """Return the share of the words in the tool's name that the request mentions."""
        words = self._names[number]
        mentioned = [word for word in words if not word.isdisjoint(terms)]
        return len(mentioned) / len(words)
