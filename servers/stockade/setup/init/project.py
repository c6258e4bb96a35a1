"""What a project and the person's settings say. Anything in the project may have been written by the model."""

import os
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from string import Template
from typing import NamedTuple

from stockade.setup.init import formats
from stockade.setup.init.writable import Writable
from stockade_policy.paths import within

MAX_BYTES = 4 << 20
_SKIPPED = {".git", ".venv", "venv", "node_modules", "target", "__pycache__"}
_XDG = {"XDG_CACHE_HOME": "~/.cache", "XDG_CONFIG_HOME": "~/.config", "XDG_DATA_HOME": "~/.local/share"}


class Setting(NamedTuple):
    text: str  # empty for a table
    key: str = ""
    file: str = ""  # set only if the model could have written the file


def expand(template: str, places: Mapping[str, str] | None = None) -> str | None:
    """None if the template names something that is not set."""
    values = {}
    for name in Template(template).get_identifiers():
        values[name] = (places or {}).get(name) or os.environ.get(name) or _XDG.get(name)
    return os.path.expanduser(Template(template).substitute(values)) if all(values.values()) else None


def expand_all(templates: Iterable[str], places: Mapping[str, str] | None = None) -> list[str]:
    return [text for template in templates if (text := expand(template, places))]


def expand_values(templates: Mapping[str, str], places: Mapping[str, str]) -> dict[str, str]:
    return {name: text for name, template in templates.items() if (text := expand(template, places))}


class Project:
    def __init__(self, root: Path, also_writable: Iterable[str] = ()) -> None:
        self.root = os.path.realpath(root)
        self.writable = Writable(self.root, also_writable)
        self._notes: dict[str, None] = {}
        self._parsed: dict[str, object] = {}

    @property
    def notes(self) -> list[str]:
        """What the person should know about the result."""
        return list(self._notes)

    def note(self, text: str) -> None:
        self._notes[text] = None

    def holds(self, path: str) -> bool:
        return within(path, self.root)

    def trusts(self, path: str) -> bool:
        """Whether the model could have had no say in what is there. If it could, the person is told."""
        if place := self.writable.on_the_way_to(path):
            self.note(f"{path} is not granted, since the way to it leads through {place}, where the model can write.")
        return not place

    def path(self, name: str) -> str:
        return os.path.normpath(os.path.join(self.root, name))

    def has(self, name: str) -> bool:
        return os.path.exists(self.path(name))

    @cached_property
    def files(self) -> list[str]:
        """Relative paths, without dependencies and build output."""
        found = []
        for folder, subfolders, names in os.walk(self.root):
            subfolders[:] = sorted(set(subfolders) - _SKIPPED)
            inner = os.path.relpath(folder, self.root)
            found += [name if inner == "." else f"{inner}/{name}" for name in sorted(names)]
        return found

    @cached_property
    def files_by_name(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for path in self.files:
            found.setdefault(os.path.basename(path), []).append(path)
        return found

    def text(self, name: str) -> str:
        """Empty if there is no such file."""
        path = self.path(name)
        if not os.path.isfile(path):
            return ""
        place = self.root if self.holds(path) else self.writable.on_the_way_to(path)
        if place and not within(os.path.realpath(path), place):
            self.note(f"{name} leads out of {'the project' if place == self.root else place}, so it was not read.")
            return ""
        try:
            with open(path, encoding="utf-8-sig", errors="replace") as file:
                return file.read(MAX_BYTES)
        except OSError as error:
            self.note(f"{name} was not read: {error.strerror}.")
            return ""

    def _data(self, name: str) -> object:
        if name not in self._parsed:
            self._parsed[name] = None
            text = self.text(name)
            try:
                self._parsed[name] = formats.parse(name, text) if text else None
            except formats.ERRORS:  # the parser's own words could quote a credential
                self.note(f"{name} is malformed or not UTF-8, so what it declares is left out.")
        return self._parsed[name]

    def lookup(
        self, sources: Iterable[str], places: Mapping[str, str] | None = None, at: str = ""
    ) -> Iterator[Setting]:
        """The values of each source in turn. `at` is where relative files start."""
        for source in sources:
            template, is_file, keys = source.partition("#")
            if not (text := expand(template, places)):
                continue
            if not is_file:
                yield Setting(text)
                continue
            name = os.path.join(at, text)
            own = name if self.writable.on_the_way_to(self.path(name)) else ""
            for key, value in formats.select(self._data(name), keys.split(".") if keys else []):
                if value is not None:
                    yield Setting(value if isinstance(value, str) else "", key, own)
