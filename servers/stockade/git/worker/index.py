"""One version of a work tree's index. Git lists it at most once, and only if someone asks what it holds."""

import os
import re
from collections.abc import Callable
from functools import cached_property

from stockade.git.worker.formats import empty_object, narrowed_to
from stockade.git.worker.listing import Listing
from stockade.git.worker.runner import GitRunner

INTENDED = "I"  # our mark for an entry of `git add -N`, which `ls-files` shows as an empty file

_VERSION_2 = b"DIRC\0\0\0\2"  # the header of an index whose format has no room for the flag of `git add -N`
_EMPTY_BLOB = "|".join(empty_object("blob", algorithm) for algorithm in ("sha1", "sha256"))
_EMPTY_FILE = re.compile(rf"\0H( \d+ (?:{_EMPTY_BLOB}) \d\t([^\0]*))".encode())


class Index(Listing):
    def __init__(self, git: GitRunner, content: bytes | None) -> None:
        self._git = git
        self.content = content  # of the index file, if there is one
        self._wait_for_listing: Callable[[], bytes] | None = None

    def start_listing(self) -> None:
        """Have git list the entries in the background, since they will be needed."""
        if self.content is not None and not self._wait_for_listing and "text" not in vars(self):
            self._wait_for_listing = self._run_listing(self.content)

    def _run_listing(self, content: bytes) -> Callable[[], bytes]:
        with self._git.other_index(content):
            return self._git.start("ls-files", "-z", "--stage", "-v")

    @cached_property
    def text(self) -> bytes:  # type: ignore[override]
        if self.content is None:
            return b"\0"
        wait = self._wait_for_listing or self._run_listing(self.content)
        self._wait_for_listing = None  # it can be called only once, even if it fails
        listing = b"\0" + wait()
        is_split = any(name.startswith("sharedindex.") for name in os.listdir(self._git.layout.git_dir))
        if self.content.startswith(_VERSION_2) and not is_split:
            return listing
        with self._git.other_index(self.content):
            return self._with_intended_marked(listing)

    def _with_intended_marked(self, listing: bytes) -> bytes:
        if not (empty := [os.fsdecode(path) for _, path in _EMPTY_FILE.findall(listing)]):
            return listing
        options = ("--cached", "--ita-invisible-in-index", "--name-only", "-z", self._git.empty_tree())
        staged = set(self._git.run("diff-index", *options, "--", *narrowed_to(empty)).split(b"\0"))
        mark = f"\0{INTENDED}".encode()
        return _EMPTY_FILE.sub(lambda found: found[0] if found[2] in staged else mark + found[1], listing)

    def paths_changed_since(self, earlier: "Index") -> set[str]:
        return set() if self.content == earlier.content else self.paths_differing_from(earlier)
