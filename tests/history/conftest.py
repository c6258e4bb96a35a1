import fcntl
import json
import os
from datetime import datetime

import pytest

from repos import Repo
from support import as_ordinary_user, eventually, stockade, tree_of, write_policy

SCRIPT = {"options": {"-c": "text"}}
PROGRAMS = {"sh": SCRIPT | {"write": "staged"}, "bash": SCRIPT, "dash": SCRIPT | {"write": True}}


def is_locked(path):
    try:
        with open(path) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


class Desk:
    """A repository, a server on it, and the person's commands. sh is staged, and dash writes in place."""

    def __init__(self, folder, start):
        self.folder = folder
        self.repo = Repo(folder / "project")
        self.project = self.repo.path
        self.env = {"HOME": str(folder)}
        self._start = start
        self.prefix = ()

    @property
    def history(self):
        """The folder, once the last change has settled."""
        folder = self.folder / ".local/state/stockade/history"
        eventually(lambda: not any(map(is_locked, folder.glob("*/landing.jsonl"))))
        return folder

    def write_policy(self, files=None, **keys):
        keys = {"filesystem": {}, "git": {}, "command": {"programs": PROGRAMS}, **keys}
        self.policy = write_policy(self.folder, files={"write": [self.project], **(files or {})}, **keys)

    def serve(self, env=None, **keys):
        self.write_policy(**keys)
        self.began = datetime.now().isoformat()
        return self.connect(env)

    def serve_as_ordinary_user(self, of_root=(), **keys):
        """Root hides several faults. The paths `of_root` then belong to another user."""
        self.write_policy(**keys)
        self.prefix = as_ordinary_user(self.folder)
        for name in of_root:
            os.lchown(self.project / name, 0, 0)
        return self.serve(**keys)

    def kept_bytes(self):
        """Of the disk, for the files that the history keeps."""
        return sum(path.stat().st_blocks * 512 for path in self.history.glob("*/contents/*"))

    def connect(self, env=None):
        env = self.env | (env or {})
        self.session = self._start("serve", "--policy", self.policy, env=env, prefix=self.prefix, elicitation={})
        self.session.timeout = 120
        return self.session

    def ok(self, tool, **arguments):
        if tool.startswith("git_"):
            arguments["repo_path"] = "."
        result = self.session.call(tool, **arguments)
        assert not result.failed, (result.blocks, self.session.stderr)
        return result

    def sh(self, script, shell="sh", **more):
        return self.session.call("run_command", command=[shell, "-c", script], **more)

    def cli(self, *words):
        return stockade(*words, "--policy", self.policy, env=self.env, prefix=self.prefix)

    def undo(self, *words, code=0):
        done = self.cli("undo", "--yes", *words)
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout

    def undo_all(self, code=0):
        return self.undo("--since", self.began, code=code)

    def changes(self, *words):
        done = self.cli("changes", "--json", *words)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def state(self):
        questions = ("for-each-ref", "symbolic-ref -q HEAD", "ls-files --stage -v", "stash list", "status --porcelain")
        env = os.environ | {"GIT_OPTIONAL_LOCKS": "0"}
        said = {
            words: self.repo.git("-c", "safe.directory=*", *words.split(), check=False, env=env) for words in questions
        }
        return tree_of(self.project) | said


@pytest.fixture
def desk(tmp_path, start):
    return Desk(tmp_path, start)
