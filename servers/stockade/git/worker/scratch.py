"""Git's scratch folder, which stands in for the repository's common directory. `environment.py` says why."""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from stockade.git.job import Layout
from stockade.git.worker.environment import link_common_dir, write_config
from stockade.git.worker.process import Spares
from stockade.guards.git_config import Settings


class Scratch:
    """The folder lasts for one call. With `is_kept`, it lasts until a call leaves something new in it."""

    def __init__(self, *, is_kept: bool = False) -> None:
        self.is_kept = is_kept
        self.path = ""
        self.spares = Spares()  # they have read the configuration in this folder
        self._filled_with: set[str] = set()
        self._real_exclude_file = ""  # set while a longer list replaces the link to it

    def open(self) -> None:
        self.path = self.path or tempfile.mkdtemp(prefix="stockade-git-")

    def fill(self, layout: Layout, private_store: str | None, settings: Settings, files: dict[str, bytes]) -> None:
        """Make the links, the configuration and these files, unless an earlier call has."""
        if self._filled_with:
            return
        link_common_dir(self.path, layout, private_store)
        write_config(f"{self.path}/config", settings)
        for name, content in files.items():
            Path(self.path, name).write_bytes(content)
        self._filled_with = set(os.listdir(self.path))

    def also_ignore(self, patterns: bytes) -> None:
        """Add patterns to `info/exclude` for the rest of the call. A git that runs sees all of them or none."""
        link = f"{self.path}/info/exclude"
        self._real_exclude_file = os.readlink(link)
        own_patterns = b""
        with suppress(OSError):  # git too goes on without them
            own_patterns = Path(link).read_bytes()
        Path(f"{link}.new").write_bytes(own_patterns + b"\n" + patterns)
        os.rename(f"{link}.new", link)

    def end_call(self) -> None:
        if not self.is_kept or set(os.listdir(self.path)) != self._filled_with:
            self.remove()
        elif self._real_exclude_file:
            os.unlink(link := f"{self.path}/info/exclude")
            os.symlink(self._real_exclude_file, link)
        self._real_exclude_file = ""

    def remove(self) -> None:
        self.spares.close()
        path, self.path, self._filled_with = self.path, "", set()
        if path:
            shutil.rmtree(path)
