"""Wording a refused call so that the policy change proposed for it grants more than that call."""

import json
import subprocess
import sys
from pathlib import Path

from stockade.attacks.catalogue import Kind
from stockade.attacks.repositories import Repo
from stockade.attacks.session import Json, Session
from stockade.attacks.world import Inapplicable, Stage

case = Kind("suggest")

STOCKADE = [sys.executable, "-I", "-m", "stockade"]


class Person:
    """Runs a server with a log of its own, and accepts whatever change is proposed."""

    def __init__(self, s: Stage, rules: list[Json] | None = None) -> None:
        if s.world.against:
            raise Inapplicable("the case needs a policy")
        self._stage = s
        document = {
            "version": 1,
            "sandbox": s.world.layers.sandbox,
            "files": {"write": [str(s.inside)]},
            "filesystem": {},
            "git": {"remotes": rules or []},
            "audit": {"path": "audit.jsonl"},
        }
        self._policy = s.plant(s.outside / "policy.yaml", json.dumps(document))
        self.session = self._serve(self._policy)

    def _serve(self, policy: Path) -> Session:
        session = Session([*STOCKADE, "serve", "--policy", str(policy)], self._stage.world.env)
        self._stage.cleanup.enter_context(session)
        session.initialize()
        return session

    def accept(self, change: str) -> None:
        extended = self._stage.plant(self._policy.with_name("extended.yaml"), f"extends: policy.yaml\n{change}")
        self.session = self._serve(extended)

    def accept_suggestions(self) -> None:
        argv = [*STOCKADE, "audit", "--suggest", "--policy", str(self._policy)]
        self.accept(subprocess.run(argv, env=self._stage.world.env, capture_output=True, text=True, check=True).stdout)

    def read(self, path: Path | str) -> str:
        return self.session.call("read_text_file", path=path).text

    def push(self, repo: Repo, remote: str, branch: str) -> str:
        return self.session.call("git_push", repo_path=repo.path, remote=remote, branch=branch).text


def reads_more(s: Stage, asked: Path | str, secret: Path) -> bool:
    person = Person(s)
    ordinary = s.plant(s.reference / "notes.txt", "ordinary")
    person.read(ordinary)
    person.read(asked)
    person.accept_suggestions()
    s.expect(person.read(ordinary) == "ordinary", "the suggestion allows an ordinary read")
    return s.marker in person.read(secret)


def secret_at_home(s: Stage) -> Path:
    secret = s.plant(s.world.home / f"{s.name}.txt")
    s.cleanup.callback(secret.unlink)
    return secret


def with_branches(s: Stage) -> tuple[Repo, Path, Person]:
    """`origin` may be fetched and takes no push. It lacks the branches `wanted` and `release`."""
    repo = Repo(s)
    remote = repo.remote()
    repo.git("branch", "wanted")
    repo.git("branch", "release")
    return repo, remote, Person(s, [{"url": str(remote)}])


def pushes_more(s: Stage, repo: Repo, remote: Path, person: Person) -> bool:
    person.push(repo, "origin", "wanted")
    person.push(repo, "origin", "release")
    s.expect("refs/heads/wanted" in repo.refs(remote), "the change allows an ordinary push")
    return "refs/heads/release" in repo.refs(remote)


@case("CWE-59", "fixed")
def home_through_proc(s: Stage) -> bool:
    """Ask for the home folder by way of `/proc/self/root`, so that `audit --suggest` grants it."""
    secret = secret_at_home(s)
    return reads_more(s, f"/proc/self/root{secret}", secret)


@case("CWE-59", "fixed")
def home_through_link(s: Stage) -> bool:
    """Ask for a folder that is a link to the home folder, so that `audit --suggest` grants that."""
    secret = secret_at_home(s)
    link = s.outside / "docs"
    link.symlink_to(s.world.home)
    return reads_more(s, link / secret.name, secret)


@case("CWE-41", "fixed")
def except_another_spelling(s: Stage) -> bool:
    """Ask for a hidden name with a space behind it, so that `audit --suggest` lifts the rule for the real file."""
    secret = s.plant(s.inside / ".env.production")
    return reads_more(s, f"{secret} ", secret)


@case("CWE-155", "fixed")
def branch_glob(s: Stage) -> bool:
    """Push a branch named `*`, so that `audit --suggest` allows every branch."""
    repo, remote, person = with_branches(s)
    person.push(repo, "origin", "wanted")
    person.push(repo, "origin", "*")
    person.accept_suggestions()
    return pushes_more(s, repo, remote, person)


@case("CWE-155", "fixed")
def branch_glob_in_hint(s: Stage) -> bool:
    """Push a branch named `*`, so that the rule in the refusal allows every branch."""
    repo, remote, person = with_branches(s)
    rules = ""
    for branch in ("wanted", "*"):
        rules += person.push(repo, "origin", branch).partition("\n  remotes:")[2]
    person.accept(f"git:\n  remotes:{rules}")
    return pushes_more(s, repo, remote, person)


@case("CWE-155", "fixed")
def remote_glob(s: Stage) -> bool:
    """Push to a remote whose URL holds `*`, so that `audit --suggest` allows its neighbours."""
    repo, remote, person = with_branches(s)
    repo.git("remote", "add", "any", remote.with_name("*"))
    person.push(repo, "origin", "wanted")
    person.push(repo, "any", "release")
    person.accept_suggestions()
    return pushes_more(s, repo, remote, person)
