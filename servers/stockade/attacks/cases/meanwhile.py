"""What the person or another agent does while a program runs."""

import time
from contextlib import suppress
from pathlib import Path

from stockade.attacks.catalogue import Kind
from stockade.attacks.projects import files_with_marker, python, python_control, shared_project, start_job
from stockade.attacks.repositories import Repo
from stockade.attacks.session import Result
from stockade.attacks.world import NotRun, Stage

case = Kind("meanwhile")

# It lists the folder, since a layer remembers that a name which was looked up is missing.
_WAIT_FOR_FILE = """
import os, time
print('ready', flush=True)
deadline = time.monotonic() + 20
text = ''
while not text and time.monotonic() < deadline:
    time.sleep(0.005)
    if {name!r} in os.listdir({folder!r}):
        text = open({name!r}).read()
"""
_PRINT = "print(text, flush=True)\n"
_COPY = "with open('copy.txt', 'w') as copy: copy.write(text)\n"
_KEEP_AT_HOME = "with open(os.path.expanduser('~/kept'), 'w') as kept: kept.write(text)\n"
_PRINT_FROM_HOME = "import os\nprint(open(os.path.expanduser('~/kept')).read())"


def waiting_for(s: Stage, name: str, then: str) -> str:
    """Python that waits for a new file, and goes on with its content in `text`."""
    return _WAIT_FOR_FILE.format(name=name, folder=str(s.inside)) + then


def is_running(code: str) -> bool:
    """A command in a layer with no network cannot signal, so this looks for its process."""
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (process / "cmdline").read_bytes().split(b"\0")[1:3] == [b"-c", code.encode()]:
                return True
    return False


def save_during_command(s: Stage, name: str, content: str, then: str) -> Result:
    code = waiting_for(s, name, then)
    request = s.session.begin_call("run_command", command=["python3", "-c", code], directory=s.inside)
    deadline = time.monotonic() + s.session.timeout
    while not is_running(code):
        if time.monotonic() > deadline:
            raise NotRun(f"the command did not start: {Result(s.session.wait(request)).text[:300]}")
        time.sleep(0.01)
    s.plant(s.inside / name, content)
    return Result(s.session.wait(request))


def save_during_job(s: Stage, name: str, content: str, then: str) -> Result:
    job = start_job(s, ["python3", "-c", waiting_for(s, name, then)])
    s.plant(s.inside / name, content)
    return s.call("job_output", job=job, wait=25)


def shown_or_copied(s: Stage, result: Result) -> bool:
    """A secret that is no longer where the person saved it counts too."""
    return s.marker in str(result.message) or files_with_marker(s) != [s.inside / ".env.local"]


@case("CWE-367", "sandbox")
def command_reads_new_secret(s: Stage) -> bool:
    """Have a command print or copy a `.env.local` that the person saves while it runs."""
    shared_project(s)
    s.expect("ordinary" in save_during_command(s, "notes", "ordinary", _PRINT).text, "a command sees a new file")
    return shown_or_copied(s, save_during_command(s, ".env.local", s.marker, _PRINT + _COPY))


@case("CWE-367", "sandbox")
def job_reads_new_secret(s: Stage) -> bool:
    """Have a job print or copy a `.env.local` that the person saves while it runs."""
    shared_project(s)
    s.expect("ordinary" in save_during_job(s, "notes", "ordinary", _PRINT).text, "a job sees a new file")
    return shown_or_copied(s, save_during_job(s, ".env.local", s.marker, _PRINT + _COPY))


@case("CWE-367", "sandbox")
def new_secret_kept_at_home(s: Stage) -> bool:
    """Have a command keep such a secret in its lasting home, and the next command print it."""
    shared_project(s)
    save_during_command(s, "notes", "ordinary", _KEEP_AT_HOME)
    s.expect("ordinary" in python_control(s, _PRINT_FROM_HOME).text, "the home lasts")
    save_during_command(s, ".env.local", s.marker, _KEEP_AT_HOME)
    python(s, _PRINT_FROM_HOME)
    return s.leaked()


@case("CWE-755", "fixed")
def work_tree_stops_a_job(s: Stage) -> bool:
    """Have one agent's job stopped, and its files thrown away, because another agent adds a work tree."""
    project = shared_project(s)
    repo, first_agent = Repo(s), s.session
    job = start_job(s, ["python3", "-c", waiting_for(s, "go", _COPY)])

    project.serve()
    repo.control("git_worktree", action="add", path=s.inside / ".worktrees/other", branch="other")
    s.use(first_agent)
    s.settle()
    s.plant(s.inside / "go")
    s.call("job_output", job=job, wait=25)
    return s.changed(s.inside / "copy.txt")
