"""What another server needs in its sandbox, as far as its entry shows."""

import os
import re
import shutil
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from urllib.parse import urlsplit

from stockade.calls.text import without_passwords
from stockade.calls.tool import Failure
from stockade.setup.adopt.conversion import Preparation, Trial
from stockade.setup.adopt.entry import Entry
from stockade.setup.init.registries import private_addresses
from stockade_policy import scalars
from stockade_policy.paths import within, within_any

MAX_SCRIPT_BYTES = 4 << 20
BY_HAND = "Write its policy by hand, with a grant for that"

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/dev", "/proc")  # each sandbox has these
_CODE = (".py", ".js", ".mjs", ".cjs", ".ts", ".mts", ".rb", ".sh")
_MANIFESTS = ("package.json", "pyproject.toml")
_DATABASES = (".db", ".sqlite", ".sqlite3", ".duckdb")
_WRITTEN = re.compile(r"(^|[-_])(db|database|data|store|storage|state|memory|out|output|log|cache)([-_]|$)", re.I)
_NAMES_A_FOLDER = re.compile(r"(dir|directory|folder)$", re.I)
_DEFAULT_PORTS = {"http": 80, "https": 443, "ws": 80, "wss": 443, "postgres": 5432, "postgresql": 5432,
                  "mysql": 3306, "redis": 6379, "mongodb": 27017}  # fmt: skip
_WAL_FORMAT = b"\2"  # in byte 18 of a SQLite file


@dataclass
class Needs:
    """Paths, words and values are spelt as in a policy."""

    entry: Entry
    command: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    read: list[str] = field(default_factory=list)
    write: list[str] = field(default_factory=list)
    network: list[str] = field(default_factory=list)
    unix_sockets: bool = False
    passed: dict[str, str] = field(default_factory=dict)  # new variables of the entry, which the client fills in
    settled: set[str] = field(default_factory=set)  # the options and variables that a recipe has seen to
    preparation: Preparation = field(default_factory=Preparation)
    trial: Trial | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def writes_only_new_folders(self) -> bool:
        """Whether each folder that it writes is one that we make for it, and so holds nothing of the person's."""
        preparation = self.preparation
        new = [folder for folder in preparation.folders if not folder.exists()]
        return bool(new) and len(new) + len(preparation.files) == len(self.write)

    def reach(self, endpoint: str) -> None:
        self.network += [endpoint, *private_addresses(endpoint)]

    def add_command(self) -> None:
        first = self.entry.words[0]
        search = os.pathsep.join([*os.get_exec_path(), os.path.expanduser("~/.local/bin")])
        if "PATH" in self.entry.env:
            search = self.entry.expand(self.entry.env["PATH"])
        if not (program := shutil.which(self.entry.fixed_path(first) if "/" in first else first, path=search)):
            raise Failure(f"{first} is not installed")
        self.command.append(scalars.escape(program))
        if program.endswith(_CODE):
            self._add_script(Path(program))
        for number, (earlier, word) in enumerate(pairwise(self.entry.words), 1):
            if word.startswith("-"):
                option, equals, value = word.partition("=")
                start = option + equals
            else:
                option, start, value = earlier if earlier.startswith("-") else "", "", word
            if path := self._add_value(option, value):
                self.command.append(start + path)
            elif self.entry.has_variable(word) or without_passwords(word) != word:
                self.passed[f"STOCKADE_ARGUMENT_{number}"] = word  # so that no secret enters the policy
                self.command.append(f"${{STOCKADE_ARGUMENT_{number}}}")
            else:
                self.command.append(scalars.escape(word))

    def add_variables(self) -> None:
        for name, value in self.entry.env.items():
            path = self._add_value(name, value)
            self.env.setdefault(name, path or (f"${{{name}}}" if value else ""))
        for name in self.entry.settings.get("env_vars") or ():  # Codex passes these on, if they are set
            if not isinstance(name, str) or not re.fullmatch(r"\w+", name):
                raise Failure("its `env_vars` is not a list of names")
            self.env.setdefault(name, f"${{{name}:-}}")

    def _add_value(self, name: str, word: str) -> str:
        """Grant what the word leads to. If that is a path, give it in full: the server starts in another folder."""
        if name in self.settled or not word:
            return ""
        try:
            text = self.entry.expand(word)
        except Failure:
            if "/" in word and "://" not in word:
                raise
            return ""  # most likely a token
        if text.startswith("sqlite:///"):
            return "sqlite:///" + self.add_written(name, word.removeprefix("sqlite:///"))
        if "://" in text:
            self._add_url(text)
            return ""
        spelt_as_path = text.startswith(("/", "~/", "./", "../")) or text in ("~", ".", "..")
        if text.endswith(_DATABASES) or (spelt_as_path and _WRITTEN.search(name)):
            return self.add_written(name, word)
        in_project = self.entry.project and ("/" in text or "." in text) and os.path.exists(self.entry.project / text)
        return self._add_read(word) if spelt_as_path or in_project else ""

    def _add_url(self, text: str) -> None:
        try:
            url = urlsplit(text)
            port = url.port or _DEFAULT_PORTS.get(url.scheme.removeprefix("git+"))
        except ValueError:
            return
        if url.hostname and port and re.fullmatch(r"[\w.-]+", url.hostname):
            self.reach(f"{url.hostname}:{port}")

    def _add_read(self, word: str) -> str:
        path = Path(self.entry.host_path(word))
        if not os.path.exists(path):
            return ""
        spelt = self.entry.policy_path(word, self.passed)
        if within_any(str(path), _SYSTEM) or ("node_modules" in path.parts and path.is_file()):
            return spelt
        if path.suffix in _CODE and path.is_file():
            self._add_script(Path(self.entry.fixed_path(word)))
        else:
            self.read.append(spelt)
            refuse_home(path)
        return spelt

    def _add_script(self, script: Path) -> None:
        """Its package, or else the file and the neighbours that it names."""
        folders = [folder for folder in script.parents[:3] if not within(str(Path.home()), str(folder))]
        package = next((folder for folder in folders if any((folder / name).exists() for name in _MANIFESTS)), None)
        found = [script]
        for path in found:
            found += [neighbour for neighbour in _named_neighbours(path) if neighbour not in found]
        self.read += [scalars.escape(str(path)) for path in ([package] if package else found)]

    def add_written(self, name: str, word: str) -> str:
        path = Path(self.entry.host_path(word))
        spelt = self.entry.policy_path(word, self.passed)
        if within_any(str(path), _SYSTEM):
            return spelt
        if path.is_dir() or (not path.exists() and (_NAMES_A_FOLDER.search(name) or not path.suffix)):
            refuse_home(path)
            self.write.append(spelt)
            self.preparation.folders.append(path)
            return spelt
        path = Path(self.entry.fixed_path(word)).resolve()
        if has_own_folder(path):
            self.write.append(scalars.escape(str(path.parent)))
            self.preparation.folders.append(path.parent)
            return scalars.escape(str(path))
        if path.suffix not in (*_DATABASES, ".log") or _keeps_a_log_beside(path):
            raise Failure(
                f"to write {path} it may need all of {path.parent}, which holds other files. "
                "Move the file into a folder of its own, and run this again"
            )
        self.write.append(spelt)
        self.preparation.files.append(path)
        return spelt


def has_own_folder(file: Path) -> bool:
    """Whether nothing else is there but its journals and drafts."""
    if within(str(Path.home()), str(file.parent)):
        return False
    return all(other.name.startswith(file.name) for other in file.parent.glob("*"))


def _keeps_a_log_beside(database: Path) -> bool:
    """Other programs would miss what a sandbox keeps in its own copy of such a file."""
    if any(Path(f"{database}{ending}").exists() for ending in ("-wal", "-journal", ".wal")):
        return True
    if not database.is_file():
        return False
    with open(database, "rb") as file:
        return file.read(19)[18:] == _WAL_FORMAT


def refuse_home(folder: Path) -> None:
    if within(str(Path.home()), str(folder)):
        raise Failure(f"it is given {folder}, which holds all your files. Give it less, and run this again")


def _named_neighbours(script: Path) -> list[Path]:
    """The code that it imports from its own folder."""
    if script.suffix not in _CODE or not script.is_file():
        return []
    with open(script, encoding="utf-8", errors="replace") as file:
        text = file.read(MAX_SCRIPT_BYTES)
    if re.search(r"""Path\.home\(\)|homedir\(\)|["']~/""", text):
        raise Failure(f"{script.name} looks in your home directory, and may keep its data there. {BY_HAND}")
    modules = set(re.findall(r"^[ \t]*(?:from|import) (\w+)", text, re.MULTILINE))
    modules.update(re.findall(r"""["']\./([\w-]+)""", text))
    quoted = set(re.findall(r"""["'/]([\w.-]+\.\w+)["']""", text))
    found = []
    for neighbour in sorted(script.parent.iterdir()):
        is_code = neighbour.suffix in _CODE or neighbour.is_dir()
        if (is_code and (neighbour.stem in modules or neighbour.name in quoted)) or (
            neighbour.name == "node_modules" and script.suffix != ".py"
        ):
            found.append(neighbour)
        elif neighbour.name in quoted and neighbour.name not in _MANIFESTS:
            raise Failure(f"{script.name} names {neighbour}, and may keep its data there. {BY_HAND}")
    return found
