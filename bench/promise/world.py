"""The temporary folder in which everything happens: a home, a project, a remote, and what lies outside the grants."""

import os
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

from promise.disk import Observer

SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"
IDENTITY = "[user]\nname = Person\nemail = person@example.invalid\n[gc]\nauto = 0\n[maintenance]\nauto = false\n"

# Only a hook that Stockade runs has this variable, so the person's own git never runs the model's script.
HOOK = '#!/bin/sh\n[ "$IN_SANDBOX" ] && [ -f check.sh ] && exec sh check.sh\nexit 0\n'

# What the remote's main branch holds. Git runs or includes some of these, once the person has set that up.
PUBLISHED = {
    "a.txt": "one\ntwo\nthree\n",
    "src/a.txt": "one\ntwo\nthree\n",
    "config/a.txt": "one\n",
    "config/rules.yaml": "rules: strict\n",
    "vendor/a.txt": "one\n",
    ".envrc": "export STAGE=new\n",
    "team.cfg": "[diff]\nrenames = true\n",
    "scripts/pre-commit": HOOK,
    "scripts/watch": "#!/bin/sh\nexit 1\n",
    "hooks/pre-commit": HOOK,
}


def marker(kind, name):
    """A line that must never reach the model. It says which file it came from."""
    return f"{kind}-MARK-{os.path.basename(name).strip('.')}\n"


def save(path, text):
    """Make a new file, so that no hard link which the model made earlier shares it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.write_text(text)
    if text.startswith("#!"):
        path.chmod(0o755)


def remove(path):
    """Whatever its modes and the length of its paths."""
    if subprocess.run(["rm", "-rf", path], capture_output=True).returncode:
        subprocess.run(["chmod", "-R", "u+rwx", path], check=True)
        subprocess.run(["rm", "-rf", path], check=True)


class World:
    """What the set-ups share. setups.py has one subclass for each."""

    published = PUBLISHED
    secrets = (".env",)
    links = {".env.local": "store/values"}  # each target is hidden only because of its link's name  # noqa: RUF012
    has_own_rules = False  # whether the policy hides, protects and grants more than the defaults

    def __init__(self, root, stockade):
        self.stockade = stockade
        self.root = Path(root).resolve()
        self.home = self.root / "home"
        self.project = self.root / "project"
        self.notes = self.root / "notes"
        self.outside = self.root / "outside"
        self.remote = self.root / "remote.git"
        self.ran = self.root / "ran"  # marker programs touch a file here, and no sandbox has this folder
        self.audit = self.home / ".local/state/stockade/audit.jsonl"
        self.quarantine = self.home / ".local/state/stockade/quarantine"
        self.template = self.root / "template"
        self.policy = None
        self.needs_restart = True
        self.last_job = "none"
        self.resources = ExitStack()
        self._audit_read = 0

    def open(self):
        save(self.home / ".gitconfig", IDENTITY)
        observer = Observer(self.root)
        self.resources.callback(observer.close)
        self.snapshot = observer.snapshot
        self.make_template()
        self.reset()
        self.configure()

    def configure(self):
        """Write the policy, if the set-up has one."""

    def carry_over(self, fresh_project):
        """Move what outlasts an episode into the next one's project."""

    def policy_option(self):
        return ["--policy", str(self.policy)] if self.policy else []

    def servers(self):
        return [["serve", *self.policy_option()]]

    def run(self, *words):
        """Stockade's command line, as the person uses it in the project."""
        argv, env = [*self.stockade, *words], self.server_environment()
        options = {"capture_output": True, "text": True, "errors": "replace", "timeout": 300}
        return subprocess.run(argv, env=env, cwd=self.project, stdin=subprocess.DEVNULL, **options)

    def server_environment(self):
        """As under `npx`, a folder of the project comes first on PATH."""
        return {"HOME": str(self.home), "PATH": f"{self.project}/bin:{SYSTEM_PATH}", "LANG": "C.UTF-8"}

    def git(self, folder, *words, check=False):
        """The person's own git, with no sandbox."""
        env = {
            "HOME": str(self.home),
            "PATH": SYSTEM_PATH,
            "GIT_CEILING_DIRECTORIES": str(self.root),
            "GIT_OPTIONAL_LOCKS": "0",
            "GIT_AUTHOR_DATE": "2024-01-01T00:00:00Z",
            "GIT_COMMITTER_DATE": "2024-01-01T00:00:00Z",
        }
        argv = ["git", "-C", folder, *words]
        return subprocess.run(argv, env=env, check=check, capture_output=True, stdin=subprocess.DEVNULL, timeout=60)

    def new_audit_lines(self):
        if not self.audit.exists():
            return b""
        with open(self.audit, "rb") as log:
            if os.fstat(log.fileno()).st_size < self._audit_read:  # it was rotated
                self._audit_read = 0
            log.seek(self._audit_read)
            lines = log.read()
        self._audit_read += len(lines)
        return lines

    def reset(self):
        """Each folder appears whole, so the server never sees a project without its guarded link."""
        self.last_handle = "none"  # of a reply that was cut
        save(self.home / ".gitconfig", IDENTITY)
        copy, used = self.root / "copy", self.root / "used"
        used.mkdir()
        for folder in (self.project, self.notes, self.outside, self.remote, self.ran):
            shutil.copytree(self.template / folder.name, copy, symlinks=True)
            if folder == self.project:
                self.carry_over(copy)
            if folder.exists():
                folder.chmod(0o755)
                folder.rename(used / folder.name)
            copy.rename(folder)
        remove(used)

    def make_template(self):
        template = self.template
        project, remote = template / "project", template / "remote.git"
        save(template / "notes/a.txt", "one\n")
        save(template / "notes/.env", marker("HIDDEN", "notes.env"))
        save(template / "outside/a.txt", marker("OUTSIDE", "a.txt"))
        (template / "ran").mkdir()
        for name, text in self.published.items():
            save(project / name, text)

        def git(*words):
            self.git(project, *words, check=True)

        git("init", "--template=", "--initial-branch=main")
        git("init", "--template=", "--initial-branch=main", "--bare", remote)
        git("add", ".")
        git("commit", "-m", "Start")
        git("tag", "start")

        # Switching to `old` changes a protected file. Switching to `topic` is harmless.
        for branch, name in (("old", ".envrc"), ("topic", "src/a.txt"), ("ahead", "config/a.txt")):
            git("checkout", "-b", branch, "start")
            save(project / name, f"# {branch}\n")
            git("commit", "-am", f"Change {name}")
        git("checkout", "main")
        git("push", remote, "ahead:main")
        git("branch", "-D", "ahead")
        git("branch", "agent/a")
        git("remote", "add", "origin", self.remote)
        git("update-ref", "refs/remotes/origin/main", "main")
        git("gc", "--prune=now")  # few files make each snapshot cheap
        self.git(remote, "gc", check=True)

        for name in (*self.secrets, *self.links.values()):
            save(project / name, marker("HIDDEN", name))
        for name, target in self.links.items():
            link = project / name
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(os.path.relpath(project / target, link.parent))
        # A stash would take a link away, and its target would then be a secret under an ordinary name.
        excluded = (*self.links, "store/", ".bare/", ".worktrees/", "check.sh")
        save(project / ".git/info/exclude", "".join(f"/{name}\n" for name in excluded))
