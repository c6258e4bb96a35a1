"""Lists of gitignore patterns, matched against absolute paths.

An accent can be stored as part of its letter (NFC) or after it (NFD), and both look the same. Patterns are kept in NFC,
and a name is tried both as it is and in NFC.
"""

import re
import unicodedata
from collections.abc import Callable
from functools import cached_property, lru_cache

import re2
from msgspec import Struct
from pathspec.patterns.gitignore.basic import GitIgnoreBasicPattern

from stockade_policy.paths import below, within

# pathspec treats a bare `*` or `**` specially, so every pattern is translated below this folder.
_TOP = "top/"
# A `Pattern.last` that stands for one ASCII name, with the ending that pathspec gives it.
_PLAIN_NAME = re.compile(r"((?:\w|\\[ .-])+)(?:\(\?:/\|\$\))?", re.ASCII)
# `re.IGNORECASE` takes these for ASCII letters, and `str.lower` does not: a dotted I, a dotless i and a long s.
_AS_ASCII = str.maketrans("\u0130\u0131\u017f", "iis")


class Pattern(Struct, frozen=True):
    text: str
    bases: tuple[str, ...]
    regex: str  # for the path below a base; it ends in a slash for a directory
    last: str  # for the last name alone: a cheap test that most names fail
    negated: bool = False


def composed(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def gitignore(text: str, bases: tuple[str, ...], label: str = "") -> Pattern:
    """Translate one pattern. Raises ValueError if it is malformed."""
    negated = text.startswith("!")
    body = composed(text).removeprefix("!")
    body = body if body.endswith("\\ ") else body.rstrip(" ")
    slash = "/" if body.endswith("/") else ""
    names = [name for name in body.split("/") if name not in ("", ".")]
    if not names or ".." in names:
        raise ValueError(text)
    if "/" not in body.rstrip("/"):
        names.insert(0, "**")
    if names[-1] == "**":
        names.append("*")
    whole, last = _translate("/".join(names) + slash), _translate(names[-1])
    return Pattern(label or text, bases, whole, last.removeprefix(f"^{_TOP}"), negated)


def literal(path: str, label: str, suffix: str = "") -> Pattern:
    """A pattern for one absolute path, which the regular expression `suffix` may follow."""
    folder, _, name = path.rpartition("/")
    last = re.escape(composed(name)) + suffix
    return Pattern(label, (folder or "/",), f"{_TOP}{last}/?", last)


@lru_cache(maxsize=1024)
def _translate(glob: str) -> str:
    regex, _ = GitIgnoreBasicPattern.pattern_to_regex(f"/{_TOP}{glob}")
    if not isinstance(regex, str):
        raise ValueError(glob)
    try:
        if "[" in glob:
            re.compile(regex)
    except re.error:
        raise ValueError(glob) from None
    return regex


@lru_cache(maxsize=8192)
def _matcher(regex: str, fold_case: bool) -> Callable[[str], object]:
    # DOTALL: a newline in a folder's name must not end the match.
    matches = re.compile(regex, re.DOTALL | (re.IGNORECASE if fold_case else 0)).fullmatch
    return lambda text: matches(text) or (not text.isascii() and matches(composed(text)))


def _folded(name: str) -> str:
    """Return the ASCII name in lower case that this name matches when case is ignored, if there is one."""
    return (name if name.isascii() else composed(name).translate(_AS_ASCII)).lower()


class _LastNames:
    """Finds patterns by the last name of a path. A plain name is looked up, since compiling hundreds is slow."""

    def __init__(self, patterns: tuple[Pattern, ...], fold_case: bool) -> None:
        self._patterns = patterns
        self._fold_case = fold_case
        self._plain: dict[str, list[int]] = {}  # here and below, by their places among the patterns
        self._wild: dict[int, str] = {}
        for index, pattern in enumerate(patterns):
            if plain := _PLAIN_NAME.fullmatch(pattern.last):
                self._plain.setdefault(_folded(plain[1].replace("\\", "")), []).append(index)
            else:
                self._wild[index] = pattern.last
        self._matches_a_wild_one = _matcher("|".join(self._wild.values()) or "(?!)", fold_case)

    def has_candidate(self, name: str) -> object:
        return _folded(name) in self._plain or self._matches_a_wild_one(name)

    def candidates(self, name: str) -> list[Pattern]:
        """Return the patterns that could match an entry of this name, the last pattern first."""
        found = list(self._plain.get(_folded(name), ()))
        if self._matches_a_wild_one(name):
            found += [index for index, last in self._wild.items() if _matcher(last, self._fold_case)(name)]
        return [self._patterns[index] for index in sorted(found, reverse=True)]


def _below(path: str, base: str) -> str:
    """Return the part of `path` after `base`, whichever Unicode form each is in.

    Empty if `path` is not below `base`.
    """
    if within(path, base):
        return below(path, base)
    if not (path.isascii() and base.isascii()) and within(composed(path), composed(base)):
        return path.split("/", base.count("/") + 1)[-1] if path.count("/") > base.count("/") else ""
    return ""


class Patterns(Struct, frozen=True, dict=True):
    """A list of patterns. As in git, the last match wins, and `!` has no effect below a matched directory."""

    patterns: tuple[Pattern, ...] = ()
    fold_case: bool = True  # on a Windows drive, `.ENV` opens `.env`

    @cached_property
    def _last_names(self) -> _LastNames:
        return _LastNames(self.patterns, self.fold_case)

    @cached_property
    def may_match(self) -> Callable[[str], object]:
        """A quick test of a bare name. If it is false, no pattern names such an entry in any folder."""
        return self._last_names.has_candidate

    @cached_property
    def _search_joined_names(self) -> Callable[[bytes], object]:
        # RE2 cannot compile a pattern that is not UTF-8. Leaving it out is safe: only ASCII names are searched.
        endings = [pattern.last for pattern in self.patterns if not re.search("[\udc80-\udcff]", pattern.last)]
        search: Callable[[bytes], object] = re2.compile(f"(?is)/(?:{'|'.join(endings)})".encode()).search
        return search

    def suspects(self, names: list[str]) -> list[str]:
        """Return the names that pass `may_match`.

        Most folders have none. One RE2 search of all the names shows that, in a time that does not grow with the rules.
        """
        joined = "/" + "/".join(names)
        if not self.patterns or (joined.isascii() and not self._search_joined_names(joined.encode())):
            return []
        return list(filter(self.may_match, names))

    @cached_property
    def _candidates_for_name(self) -> Callable[[str], list[Pattern]]:
        return lru_cache(1024)(self._last_names.candidates)

    def entry(self, path: str, is_dir: bool) -> Pattern | None:
        """Return the last pattern that matches this entry itself, even a negated one. Folders above it are ignored."""
        name = path.rpartition("/")[2]
        if not self.may_match(name):
            return None
        ending = "/" if is_dir else ""
        for pattern in self._candidates_for_name(name):
            matches = _matcher(pattern.regex, self.fold_case)
            for base in pattern.bases:
                if (rest := _below(path, base)) and matches(_TOP + rest + ending):
                    return pattern
        return None

    def match(self, path: str, is_dir: bool) -> Pattern | None:
        """The pattern that covers `path` or a directory above it."""
        if not self.patterns:
            return None
        names = path.split("/")
        may_match = self.may_match
        for count, name in enumerate(names, 1):
            if may_match(name):
                pattern = self.entry("/".join(names[:count]), is_dir or count < len(names))
                if pattern and not pattern.negated:
                    return pattern
        return None
