"""A worker that is wholly taken over: any Python code, in the sandbox that a worker gets."""

import asyncio
import os
import shutil
import socket
import sys
import tempfile

import pytest
from msgspec.structs import replace

from stockade.monitor.sandboxes.specs import files_spec
from stockade.registry import installation
from stockade_policy.loading.load import load
from stockade_sandbox.diagnose import SandboxError
from stockade_sandbox.launch import Sandbox
from support import alive, as_ordinary_user, descendants, eventually, plant, proc, stockade, write_policy


@pytest.fixture
def policy(tmp_path):
    plant(tmp_path, {"rw/a/ro/x": "", "ro/x": "", "outside/x": "", "rw/.stockade/x": ""})
    return load(str(write_policy(tmp_path, files={"write": ["rw"], "read": ["ro", "rw/a/ro"]})), installation())


def run(policy, code, confined=True):
    async def main():
        with tempfile.TemporaryFile() as out, open(os.devnull) as nothing:
            command = [sys.executable, "-I", "-c", f"import os, socket, ctypes\n{code}"]
            fds = {"stdin": nothing.fileno(), "stdout": out.fileno(), "stderr": out.fileno()}
            sandbox = Sandbox(files_spec(policy, write=True), command, confined=confined, **fds)
            status = await sandbox.wait()
            await sandbox.stop()
            return status, os.pread(out.fileno(), 1 << 16, 0).decode()

    return asyncio.run(main())


@pytest.mark.parametrize(
    "code",
    [
        "open('{root}/outside/x')",
        "open('{root}/ro/x', 'w')",
        "open('{root}/rw/a/ro/x', 'w')",
        "open('{root}/rw/.stockade/x', 'w')",
        "os.rename('{root}/rw/a', '{root}/rw/b')",
        "open('/etc/passwd')",
        "os.listdir('{home}')",
        "os.kill({pid}, 0)",
        "socket.create_connection(('127.0.0.1', {port}))",
        "socket.socket(socket.AF_UNIX).connect('{root}/ro/stream')",
        "socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b'x', '{root}/ro/datagram')",
        "assert ctypes.CDLL(None).unshare(0x10000000) == 0",
    ],
)
def test_what_works_outside_fails_inside(policy, tmp_path, code):
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.socket(socket.AF_UNIX) as stream,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as datagram,
    ):
        stream.bind(f"{tmp_path}/ro/stream")
        stream.listen()
        datagram.bind(f"{tmp_path}/ro/datagram")
        code = code.format(root=tmp_path, home=os.environ["HOME"], pid=os.getpid(), port=tcp.getsockname()[1])
        status, output = run(policy, code)
        assert status == 1 and "Traceback" in output, output
        assert run(policy, code, confined=False) == (0, "")


def test_ordinary_work_runs_inside(policy, tmp_path):
    code = f"""
import asyncio, subprocess, threading
open('{tmp_path}/rw/new', 'w').write(open('{tmp_path}/ro/x').read() + 'done')
asyncio.run(asyncio.to_thread(subprocess.run, ['true'], check=True))
open('/tmp/scratch', 'w')
"""
    assert run(policy, code) == (0, "")
    assert (tmp_path / "rw/new").read_text() == "done"


def test_no_capabilities_environment_or_writable_root(policy, monkeypatch):
    monkeypatch.setenv("HOST_SECRET", "x")
    _, output = run(policy, "print(open('/proc/self/status').read(), open('/proc/1/environ').read(), os.environ)")
    for line in ("CapEff:\t0000000000000000", "CapBnd:\t0000000000000000", "NoNewPrivs:\t1", "Seccomp:\t2", "LC_ALL"):
        assert line in output
    assert "HOST_SECRET" not in output
    for path in ("/x", "/dev/x", "/usr/x", f"{os.path.dirname(os.__file__)}/x"):
        assert "Read-only file system" in run(policy, f"open('{path}', 'w')")[1]


def test_memory_and_processes_are_limited(policy):
    limits = replace(policy.document.limits, memory=100 << 20, processes=20)
    small = replace(policy, document=replace(policy.document, limits=limits))
    assert run(policy, "bytearray(200 << 20)") == (0, "")
    assert "MemoryError" in run(small, "bytearray(200 << 20)")[1]
    assert run(small, "import resource; print(resource.getrlimit(resource.RLIMIT_NPROC))")[1] == "(20, 20)\n"


def test_a_grant_swapped_for_a_link_is_not_mounted(policy, tmp_path):
    shutil.rmtree(tmp_path / "ro")
    (tmp_path / "ro").symlink_to("outside")
    with pytest.raises(SandboxError, match="has become a symbolic link"):
        run(policy, "")


def test_it_works_for_an_ordinary_user(start, tmp_path):
    plant(tmp_path, {"app/a": "old", "outside": "x"})
    prefix, env = as_ordinary_user(tmp_path), {"HOME": str(tmp_path)}
    session = start("filesystem", tmp_path / "app", prefix=prefix, env=env)
    assert not session.call("write_file", path="b", content="new").failed
    assert (tmp_path / "app/b").stat().st_uid != 0
    assert session.call("read_text_file", path="../outside").text.startswith("Access denied")
    assert stockade("doctor", prefix=prefix, env=env).returncode == 0


def test_no_sandbox_outlives_a_killed_front(start, tmp_path):
    session = start("filesystem", tmp_path)
    assert not session.call("list_directory", path=".").failed
    pids = descendants(session.process.pid)
    assert any("bwrap" in proc(pid, "comm") for pid in pids)
    os.kill(pids[-1], 19)  # a stopped worker cannot notice that its input has ended
    session.process.kill()
    eventually(lambda: not any(map(alive, pids)))


def test_without_bwrap_each_call_is_refused_with_the_fix(start, tmp_path):
    session = start("filesystem", tmp_path, env={"PATH": str(tmp_path)})
    reply = session.call("write_file", path="a", content="x").text
    assert reply.startswith("Access denied") and "install" in reply and "bubblewrap" in reply
    assert not (tmp_path / "a").exists()
    done = stockade("doctor", env={"PATH": str(tmp_path)})
    assert done.returncode == 1 and "bubblewrap" in done.stdout


def test_with_user_namespaces_blocked_each_call_is_refused_with_the_fix(start, tmp_path):
    block = "import os, sys; open('/proc/sys/user/max_user_namespaces', 'w').write('0')"
    block += "; os.execv(sys.argv[1], sys.argv[1:])"
    session = start("filesystem", tmp_path, prefix=["unshare", "-Ur", sys.executable, "-c", block])
    for _ in range(2):
        reply = session.call("write_file", path="a", content="x").text
        assert reply.startswith("Access denied") and ("max_user_namespaces=" in reply or "AppArmor" in reply)
    assert not (tmp_path / "a").exists()


def test_doctor_prints_the_argv(policy, tmp_path):
    done = stockade("doctor", "--policy", policy.source)
    assert done.returncode == 0
    for part in ("--unshare-net", "--cap-drop ALL", f"--bind {tmp_path}/rw ", f"--ro-bind {tmp_path}/ro "):
        assert part in done.stdout


def test_the_machines_lower_limits_hold_in_place_of_the_policys(tmp_path):
    project = plant(tmp_path / "project", {"a": ""})
    programs = {"prlimit": {"arguments": "any", "write": "staged", "memory": "8GB"}}
    policy = write_policy(tmp_path, files={"write": [project]}, command={"programs": programs})
    lowered = ["prlimit", "--data=3000000000", "--fsize=2000000000"]
    done = stockade("run", "--policy", policy, "--", "prlimit", "--data", "--fsize", prefix=lowered)
    assert done.returncode == 0 and "3000000000" in done.stdout and "2000000000" in done.stdout, done.stderr
