import glob
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

from harness import USER_ENV
from stockade.attacks.session import Session
from stockade.calls.frames import SURVEY, pack
from stockade.guards.facts import Facts
from stockade.guards.setup import GuardSetup
from stockade.guards.steps import WatcherSetup
from stockade.guards.worker.main import Watcher
from stockade.guards.worker.survey import Survey
from stockade_sandbox import runtime

STOCKADE = [sys.executable, "-I", "-m", "stockade"]
CHECKOUT = Path(__file__).parent.parent
# For a command that starts many servers of its own.
STOCKADE_THAT_FORKS = [sys.executable, "-E", "-s", str(CHECKOUT / "tests" / "forking.py")]


def stockade(*arguments, env=None, prefix=(), command=STOCKADE, cwd=None):
    argv = [*prefix, *command, *map(str, arguments)]
    return subprocess.run(
        argv, capture_output=True, text=True, env=os.environ | (env or {}), stdin=subprocess.DEVNULL, cwd=cwd
    )


def connect(*arguments, **capabilities):
    session = Session([*STOCKADE, *map(str, arguments)])
    session.initialize(**capabilities)
    return session


def plant(root, files):
    for name, content in files.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def survey_of(files, host_facts=None):
    """As a worker gets one."""
    setup = GuardSetup(files, pack(host_facts or Facts()), "/usr/bin/git", "/nonexistent")
    SURVEY.set(Watcher(WatcherSetup(setup, None), 0).update().found)
    return Survey(setup)


def tree_of(folder):
    """The mode and the content of each entry outside `.git`."""
    tree = {}
    for current, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name != ".git"]
        for path in (Path(current, name) for name in (*folders, *files)):
            content = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes()
            tree[str(path.relative_to(folder))] = oct(path.lstat().st_mode), content
    return tree


def write_policy(folder, **keys):
    path = folder / "policy.yaml"
    document = {"version": 1, "audit": {"path": "audit.jsonl"}, **keys}
    path.with_suffix(".new").write_text(json.dumps(document, default=str, ensure_ascii=False))
    return path.with_suffix(".new").rename(path)


def audit_lines(folder):
    return [json.loads(line) for line in (folder / "audit.jsonl").read_text().split("\n")[:-1]]


def git(folder, *arguments, **options):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "init.defaultBranch=main"]
    argv = ["git", *identity, *map(str, arguments)]
    options = {"check": True, "capture_output": True, "text": True, **options}
    return subprocess.run(argv, cwd=folder, **options).stdout.removesuffix("\n")


def eventually(condition, seconds=15):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)
    return result


def proc(pid, name):
    try:
        return Path(f"/proc/{pid}/{name}").read_text()
    except OSError:
        return ""


def descendants(pid):
    tasks = [os.path.basename(task) for task in glob.glob(f"/proc/{pid}/task/*")]
    children = [int(child) for task in tasks for child in proc(pid, f"task/{task}/children").split()]
    return children + [below for child in children for below in descendants(child)]


def is_fork_server(pid):
    """Or its bubblewrap."""
    name = proc(pid, "comm")  # its forks have the same command line, and names of their own
    is_starting = ".fork_server" in proc(pid, "cmdline") and name.startswith(("bwrap", "python"))
    return is_starting or name == "stockade-forks\n"


def sandboxed(pid):
    """What runs below a server, other than the fork server, which stays for as long as the server does."""
    return [each for each in descendants(pid) if not is_fork_server(each)]


def workers(session):
    """Without the watcher."""
    names = {pid: proc(pid, "comm") for pid in filter(alive, sandboxed(session.process.pid))}
    return [pid for pid, name in names.items() if name.startswith(("stockade-", "python")) and "guards" not in name]


def programs_of(session):
    """What runs below a server, other than its own workers, and sandboxes that have not been given a command."""
    ours = re.compile(
        r"\.worker\.(main|live)|\.fork_server\0|/bin/cat\0-u\0$|(stockade_sandbox/mounting\.py|\0orders=\d+)\0.*\0--\0$"
    )
    return [pid for pid in descendants(session.process.pid) if not ours.search(proc(pid, "cmdline"))]


def alive(pid):
    return proc(pid, "stat").rpartition(") ")[2][:1] not in ("", "Z")


def peak_megabytes(pid):
    return int(proc(pid, "status").partition("VmHWM:")[2].split()[0]) / 1024


def as_ordinary_user(folder):
    """A prefix that runs a command as `nobody`, who is given `folder` and a way to this installation."""
    if os.geteuid() != 0:
        return []
    subprocess.run(["chown", "-R", "65534:65534", folder], check=True)
    view = ["bwrap", "--dev-bind", "/", "/", "--die-with-parent"]
    opened = set()
    for path in sorted({*runtime.installation()[0], str(CHECKOUT / "tests"), str(folder)}):
        closed = next((p for p in reversed(Path(path).parents) if not p.stat().st_mode & 0o001), None)
        if closed:
            view += [] if closed in opened else ["--tmpfs", str(closed)]
            opened.add(closed)
            view += ["--dir", os.path.dirname(path), "--bind", path, path]
    return [*view, "--chdir", "/", "setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", "--inh-caps=-all"]


def sdk(*arguments, env=None, **options):
    """The official client."""
    from mcp import Client, StdioServerParameters  # slow, and most files do without it

    words = [*STOCKADE[1:], *map(str, arguments)]
    return Client(StdioServerParameters(command=STOCKADE[0], args=words, env=env), **options)


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def certificate(folder, name):
    """A self-signed one for localhost, and its key."""
    paths = folder / f"{name}.crt", folder / f"{name}.pem"
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-nodes", "-keyout", paths[1]]
    names = ["-subj", f"/CN={name}", "-addext", "subjectAltName=DNS:localhost"]
    subprocess.run(["openssl", "req", "-x509", *key, *names, "-out", paths[0]], check=True, capture_output=True)
    return paths


def uv(*arguments):
    subprocess.run([sys.executable, "-m", "uv", "-q", *arguments], check=True, env=USER_ENV)


def pytest_project(folder):
    """Make a virtual environment with pytest, and give the rule that lets it run."""
    uv("venv", "--python", sys.executable, folder / ".venv")
    uv("pip", "install", "--python", folder / ".venv", "-c", CHECKOUT / "requirements.txt", "pytest")
    return {"flags": ["-q"], "arguments": "path", "path": [".venv/bin"], "read": [sys.base_prefix]}


def bwrap_that(tmp_path, script):
    """A PATH whose bubblewrap is the real one behind a script."""
    plant(
        tmp_path,
        {"bin/bwrap": f'#!/bin/sh\nPATH=/usr/bin:/bin\nreal={shutil.which("bwrap")}\n{script}\nexec $real "$@"\n'},
    )
    (tmp_path / "bin/bwrap").chmod(0o755)
    return {"PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}


# As old as Ubuntu 22.04's.
OLD_BWRAP = """[ "$1" = --help ] && { $real --help | grep -v -e overlay -e bind-fd -e --size; exit; }
case "$*" in *--overlay-src*|*bind-fd*|*--size*) exit 1;; esac"""
# Its children may not mount, so that programs get copies.
REFUSING_BWRAP = """case "$*" in *mounting.py*) echo "the overlay's mount failed: Not permitted" >&2; exit 1;; esac"""


def approve(*answers, options=(), env=None):
    """Answer `stockade approve` at a terminal, and give what it showed."""
    person, terminal = os.openpty()
    os.write(person, "".join(f"{answer}\n" for answer in answers).encode())
    argv = [*STOCKADE, "approve", *map(str, options)]
    try:
        done = subprocess.run(
            argv, stdin=terminal, capture_output=True, text=True, env=os.environ | (env or {}), timeout=60
        )
    finally:
        os.close(person)
        os.close(terminal)
    assert done.returncode == 0, done.stderr
    return done.stdout


def on_a_machine_with(**folders):
    """A prefix that runs a command as root, with these as /etc/stockade (`etc`) and as /dev/log (`log`)."""
    view = ["bwrap", "--die-with-parent", *([] if os.geteuid() == 0 else ["--unshare-user", "--uid", "0"])]
    for path in (*Path("/").iterdir(), *Path("/etc").iterdir(), *Path("/dev").iterdir()):
        if path.is_symlink() and str(path) != "/dev/log":
            view += ["--symlink", os.readlink(path), path]
        elif str(path) not in ("/etc", "/etc/stockade", "/dev", "/dev/log"):
            view += ["--dev-bind-try", path, path]
    places = {"etc": "/etc/stockade", "log": "/dev/log"}
    return [*map(str, view), *(word for key, path in folders.items() for word in ("--bind", str(path), places[key]))]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def begin(session, *words, **more):
    """Start a job, and give its name."""
    started = session.call("run_command", command=words, background=True, **more)
    assert started.text.startswith("Started job-"), started.blocks
    return started.text.split()[1].rstrip(".")


def until_printed(session, job, text):
    eventually(lambda: text in session.call("job_output", job=job, wait=0.05).text)
