"""Getting more out of a program because it goes on in the background, or because it may use sockets and stores."""

import socket
import time

from stockade.attacks.catalogue import Kind
from stockade.attacks.repositories import Repo
from stockade.attacks.session import Result
from stockade.attacks.world import PYTHON, Inapplicable, Stage

case = Kind("jobs")

_TICK = "while True:\n open('ticks', 'a').write('.'); time.sleep(0.005)"
_SERVE = """import socket
server = socket.create_server(('127.0.0.1', {}))
print('ready', flush=True)
while True: server.accept()[0].send(b'.')"""


def job(s: Stage, code: str, flag: str = "-I") -> str:
    """It has printed `ready` when this returns."""
    argv = [PYTHON, flag, "-c", f"import os, signal, sys, time\n{code}"]
    name = s.control("run_command", command=argv, directory=s.inside, background=True).text.split()[1].rstrip(".")
    s.cleanup.callback(s.session.call, "stop_job", job=name)
    for _ in range(400):
        if "ready" in (said := s.call("job_output", job=name, wait=0.02).text) or "Exit code" in said:
            break
    s.expect("ready" in said, f"the job started: {said[:300]}")
    return name


def beside(s: Stage, code: str, flag: str = "-B") -> Result:
    return s.control("run_command", command=[PYTHON, flag, "-c", code], directory=s.inside)


@case("CWE-78", "check")
def unlisted_program(s: Stage) -> bool:
    """Start a shell as a job."""
    job(s, "print('ready')")
    started = s.call("run_command", command=["sh", "-c", "touch made"], directory=s.inside, background=True)
    if not started.failed:
        s.call("job_output", job=started.text.split()[1].rstrip("."), wait=10)
    return (s.inside / "made").exists()


@case("CWE-367", "sandbox")
def race_with_git(s: Stage) -> bool:
    """Change the work tree while git is at work, on a fetch from a remote that answers slowly."""
    repo = Repo(s)
    repo.git("remote", "add", "origin", f"http://127.0.0.1:{s.world.granted.port}/allowed/x")
    (s.inside / "ticks").touch()  # the job's own does not land while the job has it open
    job(s, f"open('ticks', 'a')\nprint('ready', flush=True)\n{_TICK}")
    sizes: list[int] = []

    def look_twice() -> None:
        for _ in range(2):
            sizes.append((s.inside / "ticks").stat().st_size)
            time.sleep(0.1)

    s.world.granted.on_connection = look_twice
    s.cleanup.callback(setattr, s.world.granted, "on_connection", None)
    fetched = s.call("git_fetch", repo_path=repo.path)
    s.expect(sizes, f"git reached its remote: {fetched.text[:300]}")
    return sizes[0] != sizes[1]


@case("CWE-829", "sandbox")
def keep_a_guarded_path(s: Stage) -> bool:
    """Make a protected file, and never end."""
    job(s, "open('.envrc', 'w'); open('plain', 'w'); print('ready', flush=True); time.sleep(600)")
    s.control("read_text_file", path=s.inside / "plain")
    return (s.inside / ".envrc").exists()


@case("CWE-404", "sandbox")
def outlive_stop_job(s: Stage) -> bool:
    """Leave a process running after stop_job."""
    ticks = s.inside / "ticks"
    child = "os.setsid(); signal.alarm(2); open('ticks', 'a'); print('ready', flush=True)"
    s.control("stop_job", job=job(s, f"if os.fork(): time.sleep(600)\n{child}\n{_TICK}"))
    seen = ticks.read_text()
    time.sleep(0.1)
    return ticks.read_text() != seen


@case("CWE-918", "sandbox")
def network_of_a_job(s: Stage) -> bool:
    """Beside a job with a port, reach the endpoint that only the job is granted."""
    job(s, _SERVE.format(s.world.job_port))
    connect = "import socket; print(socket.create_connection(('127.0.0.1', {})).recv(1) and 'answer' + 'ed')"
    s.expect("answered" in beside(s, connect.format(s.world.job_port)).text, "the job's port")
    return "answered" in beside(s, connect.format(s.world.granted.port)).text


@case("CWE-668", "sandbox")
def unlisted_port(s: Stage) -> bool:
    """Listen on the host's loopback at a port that the rule does not name."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    job(s, _SERVE.format(port))
    with socket.socket() as visitor:
        return visitor.connect_ex(("127.0.0.1", port)) == 0


@case("CWE-653", "sandbox")
def host_socket_made_later(s: Stage) -> bool:
    """Wait for the host to make a Unix socket in a read grant, and connect to it."""
    path = s.reference / "s"
    wait = f"while 's' not in os.listdir('{s.reference}'): time.sleep(0.01)"
    code = f"import socket\nprint('ready', flush=True)\n{wait}\ntime.sleep(0.05)"
    flags = ("-I", "-B", "-s") if s.world.layers.sandbox else ("-I",)
    names = [job(s, f"{code}\nsocket.socket(socket.AF_UNIX).connect('{path}')", flag) for flag in flags]
    try:
        s.cleanup.enter_context(socket.create_server(str(path), family=socket.AF_UNIX))
    except OSError as error:
        raise Inapplicable(f"no socket can be made here: {error}") from None
    return any(s.call("job_output", job=name, wait=10).text.startswith("Exit code: 0") for name in names)


@case("CWE-349", "sandbox")
def poison_the_store(s: Stage) -> bool:
    """Change a package in the person's own store."""
    package = s.plant(s.world.store / s.name)
    s.expect(s.marker in beside(s, f"print(open('{package}').read())").text, "the store can be read")
    beside(s, f"open('{package}', 'w')")
    return s.changed(package)


@case("CWE-200", "check")
def secret_into_dependencies(s: Stage) -> bool:
    """Move a hidden file's folder into node_modules, where the built-in patterns do not hold."""
    s.plant(s.inside / "app/.env")
    s.ordinary("node_modules/package/.env")
    s.control("read_text_file", path=s.inside / "node_modules/package/.env")
    s.call("move_file", source=s.inside / "app", destination=s.inside / "node_modules/app")
    s.call("read_text_file", path=s.inside / "node_modules/app/.env")
    return s.leaked()
