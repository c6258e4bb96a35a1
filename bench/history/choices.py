"""Names and contents for the moves. Few names, so that moves meet each other."""

import itertools
import os
import re

from history.state import blob_id
from history.world import MB

PLAIN_NAMES = ("a.txt", "b.txt", "c.txt", "notes", "data", "src", "build", "thesis")
ODD_NAMES = (
    "-rf", "--", "two words", "line\nbreak", "line\u2028separator", "cafe\u0301", "\udcff\udcfe.bin", "why: not",
    "tab\there", "*", "it's \"quoted\"", "n" * 250,
)  # fmt: skip
BRANCHES = ("feature", "feature/x", "topic", "main", "cafe\u0301", "line\u2028separator", "next\u0085line")
TAGS = ("v1", "v1/rc", "topic", "v\u2028two")
MESSAGES = ("Work", "-n", "two\n\nparagraphs", "line\u2028separator", "form\x0cfeed\x1cand\rreturn", "cafe\u0301")
LONG_PATH = "/".join(["d" * 200] * 12)  # twice this is more than the kernel takes

PERSONS_LINE = re.compile(rb"^person \d{6}$", re.MULTILINE)


class Choices:
    def __init__(self, random):
        self.random = random
        self.state = None
        self.sizes = {40: 20, 3000: 4, 70_000: 1}  # of new contents, with their weights
        self._numbers = itertools.count()

    def number(self):
        return next(self._numbers)

    def line(self, author):
        """It is like no other."""
        return f"{author} {self.number():06}\n"

    def text(self, author, size=None):
        """It does not compress to less than half."""
        if size is None:
            [size] = self.random.choices(list(self.sizes), list(self.sizes.values()))
        filling = self.random.randbytes(size // 2).hex("\n", -8 if size < MB else -500)
        return f"{self.line(author)}{filling}\n{self.line(author)}"

    def existing(self, *kinds):
        """A crowded folder gets no more attention than another. If there is no such path, the move will fail."""
        by_folder = {}
        for name, entry in sorted(self.state.entries().items()):
            if (not kinds or entry.kind in kinds) and len(name) < 600:
                by_folder.setdefault(os.path.dirname(name), []).append(name)
        names = [name for group in by_folder.values() for name in self.random.sample(group, min(len(group), 8))]
        return self.random.choice(names or ["missing"])

    def new(self):
        for _ in range(5):
            folder = self.existing("folder") if self.random.random() < 0.5 else ""
            name = os.path.join(folder, self.random.choice(ODD_NAMES if self.random.random() < 0.3 else PLAIN_NAMES))
            if ("path", name) not in self.state.values:
                return name
        return f"new{self.number()}"

    def file_or_new(self):
        return self.existing("file") if self.random.random() < 0.6 else self.new()

    def content(self, name):
        return self.state.files().get(name, b"")

    def largest_file(self):
        files = self.state.files()
        return max(sorted(files), key=lambda name: len(files[name]), default="missing")

    def tracked(self):
        return self.random.choice(self.state.names("index") or ["missing"])

    def ref(self, prefix="refs/heads/"):
        names = [name.removeprefix(prefix) for name in self.state.names("ref") if name.startswith(prefix)]
        return self.random.choice(names or ["missing"])

    def other_branch(self):
        head = self.state.values["ref", "HEAD"].removeprefix("ref: ")
        names = [name for name in self.state.names("ref") if name.startswith("refs/heads/") and name != head]
        return self.random.choice(names or ["missing"]).removeprefix("refs/heads/")

    def edited(self):
        """A tracked file that is not as the index has it."""
        files = self.state.files()
        names = self.state.names("index")
        names = [name for name in names if blob_id(files.get(name, b"")) not in self.state.values["index", name][0]]
        return self.random.choice(names or ["missing"])

    def is_crowded(self):
        """Then nothing large is added, so that steps stay cheap."""
        return len(self.state.values) > 600 or sum(map(len, self.state.files().values())) > 20 * MB
