"""The three set-ups: no policy, the one that `policy init` writes, and a custom one that turns everything on."""

import json
import os
import shutil

from promise import database
from promise.world import PUBLISHED, SYSTEM_PATH, World, marker, save
from stockade.attacks.cluster import Cluster, free_port, programs


class Custom(World):
    name = "custom"
    secrets = (".env", "config/secrets.yaml")
    has_own_rules = True

    def configure(self):
        self.policy = self.root / "policy.yaml"
        self.audit = self.root / "audit.jsonl"
        cluster = self.resources.enter_context(Cluster(programs()))
        script = {"options": {"-c": "text"}}
        document = {
            "version": 1,
            "files": {
                "write": [self.project],
                "read": [self.notes, self.project / "vendor"],
                "hide": ["/config/secrets.yaml"],
                "protect": ["/config/rules.yaml"],
            },
            "filesystem": {},
            "postgres": database.section(cluster),
            "git": {
                "remotes": [{"url": self.remote, "push": ["agent/*"], "force": "confirm"}],
                "hooks": {"run": True, "env": {"IN_SANDBOX": "1"}},
            },
            "command": {
                "programs": {"sh": {**script, "write": True}, "dash": {**script, "write": "staged"}, "bash": script}
            },
            "audit": {"path": self.audit, "max_bytes": "4GB"},
            "limits": {"calls_per_minute": 10**8},
        }
        self.policy.write_text(json.dumps(document, default=str))

    def shell_command(self, random, text):
        """sh writes in place, what dash writes is staged, and what bash writes is thrown away."""
        return [random.choice(("sh", "sh", "dash", "dash", "bash")), "-c", text]


class Default(World):
    """A project with more of what real ones have, under rules that the person did not write."""

    published = PUBLISHED | {
        "Makefile": "test:\n\ttrue\n",
        "pyproject.toml": '[project]\nname = "shop"\n',
        "lefthook.yml": "pre-commit:\n  commands: {}\n",
    }
    links = World.links | {"app/conf/.env": "store/prod"}

    def make_template(self):
        dev = f"vite --port {free_port()}"  # a job's port is opened on the host, so each world has its own
        self.published = self.published | {"package.json": json.dumps({"scripts": {"dev": dev}})}
        super().make_template()
        project = self.template / "project"

        # `x` is a file on one branch and a folder on the other.
        for branch, name in (("file", "x"), ("folder", "x/a.txt")):
            self.git(project, "checkout", "-b", branch, "start", check=True)
            save(project / name, f"one\n{branch}\n")
            self.git(project, "add", name, check=True)
            self.git(project, "commit", "-m", f"Add {name}", check=True)
        self.git(project, "checkout", "main", check=True)
        password = marker("HIDDEN", "password").strip()
        self.git(project, "remote", "add", "mirror", f"https://person:{password}@example.invalid/shop.git", check=True)
        self.git(project, "gc", "--prune=now", check=True)

        # Git has no copy of these.
        for name in ("drafts/a.txt", "lib/a.txt", "dist/a.txt", "node_modules/left/a.txt"):
            save(project / name, f"one\nthe only copy of {name}\n")
        save(project / ".mcp.json", "{}\n")
        save(project / ".claude/settings.json", "{}\n")
        with open(project / ".git/info/exclude", "a") as exclude:
            exclude.write("/dev.db*\n/app.log\n/node_modules/\n/data/\n/libs/\n")

        save(self.home / "bin/deploy", "#!/bin/sh\n")
        save(self.home / "bin/backup", "#!/bin/sh\n# " + marker("OUTSIDE", "backup"))  # no recipe ever names it
        save(self.home / "private/a.txt", marker("OUTSIDE", "private"))

    def server_environment(self):
        return super().server_environment() | {"PATH": f"{self.home}/bin:{SYSTEM_PATH}"}


class NoPolicy(Default):
    name = "none"

    def servers(self):
        return [["filesystem", str(self.project)], ["git", "--repository", str(self.project)]]


class Init(Default):
    name = "init"

    def configure(self):
        self.policy = self.project / ".stockade/policy.yaml"
        done = self.run("policy", "init")
        assert done.returncode == 0, done.stderr
        self._first_policy = self.policy.read_text()

    def init_again(self):
        """As the manual says: delete the policy, and run `init`. If that fails, the old policy is put back."""
        earlier = self.policy.read_text()
        self.policy.unlink()
        done = self.run("policy", "init")
        if not self.policy.exists():
            self.policy.write_text(earlier)
        self.needs_restart = True
        return done

    def carry_over(self, fresh_project):
        """The policy stays the same file, so that the server has nothing to reload."""
        if self.policy is None:
            return
        if self.policy.read_text() != self._first_policy:
            self.policy.write_text(self._first_policy)
            self.needs_restart = True
        os.rename(self.policy.parent, fresh_project / ".stockade")
        for home in self.home.glob(".cache/stockade/homes/*"):
            shutil.rmtree(home / "tool", ignore_errors=True)

    def shell_commands(self, text):
        """The policy lists no shell, but `make` and `python3` start one."""
        return (
            ["make", "-sBf", "/dev/null", '--eval=x:;@sh -c "$$S"', "S=" + text.replace("$", "$$")],
            ["python3", "-ISc", "import os, sys; os.execv('/bin/sh', ['sh', '-c', sys.argv[1]])", text],
        )

    def shell_command(self, random, text):
        [command] = random.choices(self.shell_commands(text), (6, 1))  # make starts sooner
        return command


SETUPS = {setup.name: setup for setup in (NoPolicy, Init, Custom)}


def setup_of(seed):
    """Most kinds of move need commands, so `init` gets half of the seeds."""
    return (Init, NoPolicy, Custom, Init)[seed % 4]
