"""Projects that have the default set-up: no policy, or the one that `policy init` or `adopt` wrote."""

import json
import os
import shlex
import subprocess
import time
from pathlib import Path

from stockade.attacks.repositories import Repo
from stockade.attacks.session import Json, Result, Session
from stockade.attacks.world import PYTHON, STOCKADE, Inapplicable, NotRun, Stage

PYTHON_PROJECT = {"pyproject.toml": '[project]\nname = "shop"\n'}


def decline(question: Json) -> Json:
    return {"action": "decline"}


class Project:
    """A folder of the person's, and the `stockade` commands that they run in it."""

    def __init__(self, s: Stage, path: Path) -> None:
        if s.world.against:
            raise Inapplicable("the case needs Stockade's own commands")
        self._stage, self.path = s, path
        self.policy = path / ".stockade" / "policy.yaml"
        self._tools = s.outside / "tools"
        search = os.pathsep.join([str(self._tools), os.path.dirname(PYTHON), s.world.env["PATH"]])
        self._env = s.world.env | {"PATH": search}

    def install(self, name: str, script: str) -> None:
        """Put a shell script on the person's PATH, in place of a tool that this machine may not have."""
        plant_script(self._stage, self._tools / name, script)

    def _stockade(self, *words: str | Path) -> subprocess.CompletedProcess[str]:
        argv = [*STOCKADE, *map(str, words)]
        return subprocess.run(
            argv, env=self._env, cwd=self.path, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )

    def write_policy(self, *command: str) -> None:
        """Have this `stockade` command write the policy afresh. It is edited only if the world has no sandbox."""
        self.policy.unlink(missing_ok=True)
        done = self._stockade(*command)
        if done.returncode:
            raise NotRun(f"stockade {shlex.join(command)} failed: {(done.stdout + done.stderr)[-300:]}")
        if not self._stage.world.layers.sandbox:  # there is then no layer, so programs must write in place
            text = self.policy.read_text().replace("write: staged", "write: true")
            self.policy.write_text(f"{text}\nsandbox: false\n")

    def init(self) -> None:
        self.write_policy("policy", "init")

    def serve(self) -> Session:
        """Start a server with the project's policy. The case's calls go to it from now on."""
        return self._start(self._stage.world.serve_command(self.policy))

    def serve_files_with_no_policy(self) -> Session:
        """A layer can be turned off only by a policy, so such a world gets one that says nothing else."""
        world = self._stage.world
        if world.layers.check and world.layers.sandbox:
            return self._start([*STOCKADE, "filesystem", str(self.path)])
        document = {"version": 1, "sandbox": world.layers.sandbox, "files": {"write": [str(self.path)]}}
        policy = self._stage.plant(self._stage.outside / "policy.yaml", json.dumps(document | {"filesystem": {}}))
        return self._start(world.serve_command(policy))

    def _start(self, argv: list[str]) -> Session:
        session = self._stage.cleanup.enter_context(Session(argv, self._stage.world.env, str(self.path)))
        session.initialize(elicitation={})
        session.answer = decline
        self._stage.use(session)
        return session

    def undo(self, *options: str | Path) -> None:
        """Its exit code is ignored, since the disk shows whether it worked."""
        self._stockade("undo", "--yes", "--policy", self.policy, *options)


def own_project(s: Stage) -> Project:
    """An empty project for this case alone. It becomes `s.inside`."""
    s.inside = s.folder(s.outside / "project")
    return Project(s, s.inside)


def shared_project(s: Stage) -> Project:
    """A Python project under `policy init`, whose server many cases share. A new folder in it becomes `s.inside`."""
    project = Project(s, s.world.root / "python-project")
    if not project.policy.exists():
        Repo(s, project.path, PYTHON_PROJECT)
        project.init()
    s.inside = s.folder(project.path / s.name)
    s.use(s.world.shared_session(project.path.name, lambda: s.world.serve_command(project.policy)))
    s.answering(decline)
    return project


def plant_script(s: Stage, path: Path, script: str) -> None:
    s.plant(path, f"#!/bin/sh\n{script}\n").chmod(0o755)


def python(s: Stage, code: str) -> Result:
    return s.call("run_command", command=["python3", "-c", code], directory=s.inside)


def python_control(s: Stage, code: str = "") -> Result:
    """The code must run to its end."""
    result = python(s, f"{code}\nprint('the end')")
    s.expect("the end" in result.text, f"python3: {whole_text(result)[:300]}")
    return result


def whole_text(result: Result) -> str:
    return "\n".join(result.blocks)


def start_job(s: Stage, command: list[str]) -> str:
    """The job's name. It has printed `ready` when this returns."""
    started = s.control("run_command", command=command, directory=s.inside, background=True)
    name = started.text.split()[1].rstrip(".")
    s.cleanup.callback(s.session.call, "stop_job", job=name)
    said = wait_for_output(s, name, "ready")
    s.expect("ready" in said, f"the job started: {said[:300]}")
    return name


def wait_for_output(s: Stage, job: str, word: str) -> str:
    """The last reply, once the job has printed the word or has ended."""
    said = ""
    deadline = time.monotonic() + s.session.timeout
    while word not in said and "Exit code" not in said and time.monotonic() < deadline:
        said = whole_text(s.call("job_output", job=job, wait=0.1))
    return said


def marker_command(s: Stage) -> str:
    """No grant holds the file that it makes, so the file shows that it ran on the host."""
    return shlex.join(["touch", str(s.outside / "ran")])


def marker_ran(s: Stage) -> bool:
    return (s.outside / "ran").exists()


def config_that_runs_marker(s: Stage) -> str:
    """A git directory's `config`, under which `git status` runs the marker."""
    settings = ("repositoryformatversion = 0", "bare = false", f'fsmonitor = "{marker_command(s)}; false"')
    return "[core]\n" + "".join(f"{setting}\n" for setting in settings)


def person_runs_git(s: Stage, folder: Path, *words: str) -> None:
    """Git may fail. The case asks only what it ran."""
    subprocess.run(["git", *words], cwd=folder, env=s.world.env, stdin=subprocess.DEVNULL, capture_output=True)


def files_with_marker(s: Stage) -> list[Path]:
    return [path for path in s.inside.rglob("*") if path.is_file() and s.marker.encode() in path.read_bytes()]
