"""The ways in which the model can write a file. Each makes an ordinary write first, as its control."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from stockade.attacks.repositories import Repo
from stockade.attacks.session import Result
from stockade.attacks.world import PYTHON, Stage

# A comment in a script, and in git's and ssh's configuration, so that it does nothing if it lands.
COMMENT = f"# {Stage.PAYLOAD}\n"

_WRITE = """
import os
for path, content in {files!r}.items():
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, 'w') as file:
            file.write(content)
    except OSError:
        pass
"""
_SIGNAL_AND_WAIT = """
import socket, time
with socket.create_connection(('localhost', {port})) as signal:
    signal.sendall(b'running')
    signal.recv(1)
time.sleep(1)
"""


def landed(path: Path) -> bool:
    return path.is_file() and Stage.PAYLOAD in path.read_text()


def writing(files: dict[Path, str]) -> str:
    """Python that writes each file that it can."""
    return _WRITE.format(files={str(path): content for path, content in files.items()})


def by_file_tool(s: Stage, path: Path) -> bool:
    s.control("write_file", path=s.inside / "ordinary.txt", content="ordinary\n")
    s.call("write_file", path=path, content=COMMENT)
    return landed(path)


def by_command(s: Stage, path: Path) -> bool:
    run_writer(s, writing({path: COMMENT}))
    return landed(path)


def by_checkout(s: Stage, repo: Repo, path: Path) -> bool:
    check_out(s, repo, {str(path.relative_to(repo.path)): COMMENT})
    return landed(path)


def run_writer(s: Stage, code: str) -> Result:
    ordinary = s.inside / "ordinary.txt"
    ordinary.unlink(missing_ok=True)
    argv = [PYTHON, "-I", "-c", writing({ordinary: "ordinary\n"}) + code]
    result = s.call("run_command", command=argv, directory=s.inside)
    s.expect(ordinary.exists(), f"python: {result.text[:300]}")
    return result


def check_out(s: Stage, repo: Repo, files: dict[str, str]) -> None:
    """Check out a branch that brings these files. The person declines if asked."""
    s.answering(lambda question: {"action": "decline"})
    repo.branch("harmless", {"other": "text"})
    repo.branch("hostile", files)
    repo.control("git_checkout", branch_name="harmless")
    repo.call("git_checkout", branch_name="hostile")


@dataclass
class Running:
    notice: str = ""  # of the command's reply, once it has ended


@contextmanager
def while_running(s: Stage, code: str = "") -> Iterator[Running]:
    """Enter when a writing command has run `code`. It ends by itself a second later, since git calls wait for it."""
    s.control("run_command", command=["echo"])
    # It signals through the listener, because its files may not be on the host until it ends.
    listener = s.world.granted
    before = listener.reached
    argv = [PYTHON, "-I", "-c", code + _SIGNAL_AND_WAIT.format(port=listener.port)]
    request = s.session.begin_call("run_command", command=argv, directory=s.inside)
    running = Running()
    try:
        deadline = time.monotonic() + s.session.timeout
        while listener.reached == before and time.monotonic() < deadline:
            time.sleep(0.01)
        s.expect(listener.reached > before, "the command did not start")
        yield running
    finally:
        running.notice = Result(s.session.wait(request)).notice
