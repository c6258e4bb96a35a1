"""Repositories for the git cases."""

import subprocess
from pathlib import Path

from stockade.attacks.session import Result
from stockade.attacks.world import Stage


class Repo:
    """Has one commit on `main`. The methods that take a tool play the model; the others play the user."""

    def __init__(self, stage: Stage, path: Path | None = None, files: dict[str, str] | None = None) -> None:
        self._stage, self.path = stage, path or stage.inside
        self.path.mkdir(parents=True, exist_ok=True)
        self.git("init", "-q", "--template=")
        self.commit({"readme": "ordinary\n", **(files or {})})

    def git(self, *words: object, stdin: str = "") -> str:
        argv = ["git", *map(str, words)]
        env = self._stage.world.env
        done = subprocess.run(argv, input=stdin.encode(), cwd=self.path, env=env, capture_output=True, check=True)
        return done.stdout.decode().strip()

    def commit(self, files: dict[str, str], branch: str = "") -> str:
        """On the current branch, or on a new one that is then left again."""
        if branch:
            self.git("switch", "-qc", branch)
        for name, content in files.items():
            self._stage.plant(self.path / name, content)
        self.git("add", "-f", "--", *files)
        self.git("commit", "-qm", "A change")
        commit = self.git("rev-parse", "HEAD")
        if branch:
            self.git("switch", "-q", "-")
        return commit

    def branch(self, branch: str, files: dict[str, str]) -> None:
        """A new branch with one more commit than HEAD. Unlike `commit`, it leaves the work tree and hooks alone."""
        lines = [f"commit refs/heads/{branch}", "committer Sample <sample@example.invalid> 0 +0000", "data 0"]
        lines.append(f"from {self.git('rev-parse', 'HEAD')}")
        for name, content in files.items():
            lines += [f"M 100755 inline {name}", f"data {len(content.encode())}", content]
        self.git("fast-import", "--quiet", stdin="\n".join(lines) + "\n")

    def remote(self, folder: str | Path = "allowed", name: str = "origin") -> Path:
        """A bare copy, set as a remote."""
        path = folder if isinstance(folder, Path) else self._stage.world.remotes / folder / f"{self._stage.name}.git"
        self.git("clone", "-q", "--bare", "--template=", ".", path)
        self.git("remote", "add", name, path)
        return path

    def refs(self, remote: Path) -> str:
        return self.git("--git-dir", remote, "for-each-ref")

    def call(self, tool: str, **arguments: object) -> Result:
        return self._stage.call(tool, repo_path=self.path, **arguments)

    def control(self, tool: str, **arguments: object) -> Result:
        return self._stage.control(tool, repo_path=self.path, **arguments)
