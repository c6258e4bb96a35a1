"""The Windows or macOS machine around this Linux, whose clients start Stockade through a launcher."""

import getpass
import os
import re
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import ClassVar

from stockade.calls.tool import Failure
from stockade.setup.adopt.launchers import program_name

HOME_VARIABLE = "STOCKADE_HOST_HOME"

# In full, since Windows looks for a bare name in the working directory first, where the model can write.
_WSL = r"C:\Windows\System32\wsl.exe"
_PROFILE_ON_PATH = re.compile(r"(/.*)/AppData/Local/Microsoft/WindowsApps/?", re.IGNORECASE)
_DRIVE_PATH = re.compile(r"(?P<drives>.*?/)[a-z]/.+")


@dataclass(frozen=True)
class Windows:
    name: ClassVar[str] = "Windows"
    home: Path  # as Linux sees it
    drives: Path  # holds a folder for each letter
    distribution: str

    @property
    def app_data(self) -> Path:
        return self.home / "AppData/Roaming"

    def holds(self, path: Path) -> bool:
        return any(folder.parent == self.drives and len(folder.name) == 1 for folder in (path, *path.parents))

    def path(self, text: str) -> str:
        """How Linux spells it. A relative path stays relative."""
        path = PureWindowsPath(text)
        if re.fullmatch(r"[A-Za-z]:", path.drive) and path.root:
            return str(self.drives.joinpath(path.drive[0].lower(), *path.parts[1:]))
        if path.drive.lower() in (rf"\\{name}\{self.distribution.lower()}" for name in ("wsl$", "wsl.localhost")):
            return str(Path("/", *path.parts[1:]))
        if path.anchor and not self.holds(Path(path.as_posix())):
            raise Failure(f"{text} is neither on a drive of Windows nor in {self.distribution}")
        return path.as_posix()

    def command_of(self, words: list[str]) -> list[str]:
        """An entry's command as it would be written for Linux, but for its paths."""
        if program_name(words[0]) == "cmd" and len(words) > 2 and words[1].lower() == "/c":
            words = words[2:] if len(words) > 3 else words[2].split()
        return [program_name(words[0]), *words[1:]]

    def launcher(self, variables: list[str]) -> tuple[list[str], dict[str, str]]:
        """What goes before a command, and what `env` needs so that `variables` arrive. `--exec` uses no shell."""
        words = [_WSL, "--distribution", self.distribution, "--user", getpass.getuser(), "--cd", "~", "--exec"]
        return words, {"WSLENV": ":".join(variables)} if variables else {}


@dataclass(frozen=True)
class Mac:
    name: ClassVar[str] = "macOS"
    home: Path  # Lima mounts it under the same path
    limactl: str
    instance: str

    @property
    def app_data(self) -> Path:
        return self.home / "Library/Application Support"

    def holds(self, path: Path) -> bool:
        return path.is_relative_to(self.home)

    def path(self, text: str) -> str:
        if text.startswith("/") and not self.holds(Path(os.path.normpath(text))):
            raise Failure(f"{text} is outside {self.home}, so here it would name one of Linux's own folders")
        return text

    def command_of(self, words: list[str]) -> list[str]:
        return words

    def launcher(self, variables: list[str]) -> tuple[list[str], dict[str, str]]:
        """`limactl` quotes each word for the shell that ssh starts."""
        if variables:
            raise Failure(
                f"Lima would pass {', '.join(variables)} on ssh's command line, where other users can read it. "
                "Write its policy by hand"
            )
        return [self.limactl, "shell", "--workdir", "/", self.instance], {}


Host = Windows | Mac


def _windows(distribution: str) -> Windows | None:
    """WSL appends Windows's PATH to ours, and that names a folder in the person's profile."""
    profiles = (found[1] for found in map(_PROFILE_ON_PATH.fullmatch, os.get_exec_path()) if found)
    if not (home := os.environ.get(HOME_VARIABLE, next(profiles, ""))):
        return None
    if not (found := _DRIVE_PATH.fullmatch(home)):
        raise Failure(f"{home} is not on a drive of Windows. Set {HOME_VARIABLE} to a path such as /mnt/c/Users/NAME")
    return Windows(Path(home), Path(found["drives"]), distribution)


def current() -> Host | None:
    """None on a plain Linux machine, or if the person has emptied the variable."""
    if distribution := os.environ.get("WSL_DISTRO_NAME"):
        return _windows(distribution)
    # The Lima template sets these.
    home, limactl, instance = map(os.environ.get, (HOME_VARIABLE, "STOCKADE_LIMACTL", "STOCKADE_LIMA_INSTANCE"))
    return Mac(Path(home), limactl, instance) if home and limactl and instance else None


def holding(path: Path) -> Host | None:
    """The host, if the path is on its disk. A client's file there is taken to be read by a client of the host."""
    host = current()
    return host if host and host.holds(path) else None
