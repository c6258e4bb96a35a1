"""A worker that is forked into its sandbox gets what one that bubblewrap starts would get, and nothing more."""

import ast
import asyncio
import dataclasses
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from stockade_sandbox import fork_server_process, forked, runtime
from stockade_sandbox.launch import Sandbox
from stockade_sandbox.spec import SandboxSpec
from support import CHECKOUT, alive, as_ordinary_user, descendants, eventually, is_fork_server, proc, workers

SOURCE = CHECKOUT / "servers"
DESCRIBE = """
import json, os, signal
status = dict(line.split(":") for line in open("/proc/self/status"))
wanted = "Umask Uid Gid Groups CapInh CapPrm CapEff CapBnd CapAmb NoNewPrivs Seccomp Seccomp_filters SigBlk SigIgn"
print(json.dumps({
    "status": {name: status[name] for name in wanted.split()},
    "limits": open("/proc/self/limits").read(),
    "mounts": [line.split()[4:6] for line in open("/proc/self/mountinfo")],
    "environment": dict(os.environ),
    "directory": os.getcwd(),
    "host": os.uname().nodename,
    "shared with the first process": {
        name: os.readlink(f"/proc/self/ns/{name}") == os.readlink(f"/proc/1/ns/{name}")
        for name in os.listdir("/proc/self/ns")
    },
}))
"""
KINDS = {
    "plain": {},
    "closed folders": {"enters_closed_folders": True, "changes_closed_folders": True, "tells_owners_apart": True},
    "small": {"memory": 200 << 20, "processes": 9, "file_bytes": 5000, "directory": "/usr"},
    "sockets": {"unix_sockets": True, "env": {"LC_ALL": "C.UTF-8", "TZ": "Asia/Tokyo", "ODD": "a=b\nc"}},
}


def use_probe(patch=setattr):
    """Make `probe` a part of the installation, for a new fork server."""
    roots = (*runtime._import_roots(), str(Path(__file__).parent))
    patch(runtime, "_import_roots", lambda: roots)
    patch(runtime, "installation", runtime.installation.__wrapped__)
    patch(fork_server_process, "_servers", {})


@pytest.fixture
def probe(monkeypatch):
    use_probe(monkeypatch.setattr)
    yield
    for server in fork_server_process._servers.values():
        server.close()


def by_exec(spec, module, **options):
    return Sandbox(spec, runtime.python_command(module), **options)


def run(code, start=forked.start_module, module="probe", inherited=(), stop_once_printed=False, **keys):
    async def main():
        read, links = runtime.installation()
        spec = dataclasses.replace(SandboxSpec(1 << 30, 100, read, links=links, env={"LC_ALL": "C.UTF-8"}), **keys)
        with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as out:
            os.pwrite(given.fileno(), code.encode(), 0)
            streams = {"stdin": given.fileno(), "stdout": out.fileno(), "stderr": out.fileno()}
            sandbox = start(spec, module, confined=True, inherited=inherited, **streams)
            if stop_once_printed:
                eventually(lambda: os.fstat(out.fileno()).st_size)
            else:
                await sandbox.wait()
            await sandbox.stop()
            return os.pread(out.fileno(), 1 << 20, 0).decode()

    return asyncio.run(main())


def compare_all_kinds():
    for keys in KINDS.values():
        ours, theirs = (json.loads(run(DESCRIBE, start, **keys)) for start in (forked.start_module, by_exec))
        assert ours == theirs, (ours, theirs)
    assert run("print(open('/proc/self/comm').read())").strip() == "probe"  # so it was a fork


def test_a_fork_is_confined_like_a_process_that_bubblewrap_starts(probe):
    compare_all_kinds()


def test_that_holds_for_an_ordinary_user(tmp_path):
    here = Path(__file__).parent
    code = f"import sys; sys.path += {[str(here), *sys.path]}; import test_forked as t; "
    code += "t.use_probe(); t.compare_all_kinds()"
    subprocess.run([*as_ordinary_user(tmp_path), sys.executable, "-IBc", code], check=True, cwd="/")


def test_it_has_only_its_own_descriptors_under_their_numbers(probe, tmp_path):
    code = "import os; print({n: os.readlink(p) for n in range(3, 999) if os.path.lexists(p := f'/proc/self/fd/{n}')})"
    with open(tmp_path / "given", "w") as given:
        found = ast.literal_eval(run(code, inherited=[given.fileno()]))
        assert found.pop(given.fileno()) == given.name
    assert [target.partition(":")[0] for target in found.values()] == ["socket"]  # to the placeholder


def test_its_interpreter_cannot_be_changed_through_proc(probe):
    assert run("import os; print(os.statvfs('/proc/self/exe').f_flag & os.ST_RDONLY)") == "1\n"


def test_nothing_passes_from_one_worker_to_the_next(probe):
    look = "import os, sys; print(os.environ.get('MARKER'), hasattr(sys, 'marker'), os.listdir('/tmp'))"
    leave = "import sys; sys.marker = open('/tmp/marker', 'w'); "
    assert run(leave + look, env={"MARKER": "first"}) == "first True ['marker']\n"
    assert run(look) == "None False []\n"


def test_a_fork_that_is_less_confined_does_not_run(probe, monkeypatch):
    """The test gives the placeholder one filter more than the fork gets."""
    allow_all = (6).to_bytes(4, sys.byteorder) + (0x7FFF0000).to_bytes(4, sys.byteorder)
    code = f"import os, sys; sys.path += {list(runtime._import_roots())}; from stockade_sandbox import joining; "
    code += f"joining._install_filter({allow_all}); os.execv('/bin/cat', ['cat'])"
    assert run("print('ran')") == "ran\n"
    monkeypatch.setattr(forked, "_PLACEHOLDER", (sys.executable, "-ISc", code))
    assert run("print('ran')") == "a worker could not enter it: it differs from its sandbox in Seccomp_filters\n"


def test_it_cannot_enter_another_namespace(probe):
    code = "import ctypes, os; libc = ctypes.CDLL(None, use_errno=True); "
    code += "print(libc.setns(os.open('/proc/1/ns/uts', 0), 0), libc.unshare(0x10000000), ctypes.get_errno())"
    assert run(code) == "-1 -1 1\n"
    assert run("import socket; socket.socket(socket.AF_UNIX)", unix_sockets=True) == ""
    assert "PermissionError" in run("import socket; socket.socket(socket.AF_UNIX)")


def test_stopping_lets_it_and_its_children_clean_up(probe):
    code = """
import signal, subprocess, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
child = subprocess.Popen(["/bin/sleep", "60"])
try:
    print("started", flush=True)
    time.sleep(60)
finally:
    time.sleep(0.05)
    print("child", child.wait(), flush=True)
"""
    assert run(code, stop_once_printed=True) == f"started\nchild {-signal.SIGTERM}\n"


def test_a_module_that_cannot_be_imported_says_so_and_spoils_nothing(probe):
    assert "No module named 'absent'" in run("", module="absent")
    assert run("print('ran')") == "ran\n"


def test_the_fork_server_sees_no_grant_and_can_write_nothing(start, tmp_path):
    (tmp_path / "marker").touch()
    session = start("filesystem", tmp_path)
    assert not session.call("get_file_info", path="marker").failed
    [worker] = workers(session)
    [server] = (pid for pid in descendants(session.process.pid) if proc(pid, "comm") == "stockade-forks\n")
    assert os.path.exists(f"/proc/{worker}/root{tmp_path}/marker")
    assert not os.path.exists(f"/proc/{server}/root{tmp_path}/marker")
    assert not os.path.exists(f"/proc/{server}/root/proc")
    assert {line.split()[5][:2] for line in proc(server, "mountinfo").splitlines()} == {"ro"}


def test_the_workers_imports_leave_nothing_that_forks_could_share(probe):
    modules = [".".join(path.relative_to(SOURCE).with_suffix("").parts) for path in SOURCE.glob("**/worker/*.py")]
    entry_points = [name for name in modules if name.endswith((".main", ".live", ".interpreter"))]
    assert len(entry_points) >= 7
    for module in entry_points:
        run("", module=module)
    [server] = fork_server_process._servers.values()
    [pid] = descendants(server._process.pid)
    assert "psycopg" in proc(pid, "maps")
    assert not re.findall(r"(?m)^\S+ .w.s .*", proc(pid, "maps"))
    eventually(lambda: sorted(os.listdir(f"/proc/{pid}/fd")) == ["0", "1", "2"])
    assert os.listdir(f"/proc/{pid}/task") == [str(pid)]


def test_a_tight_memory_limit_is_not_spent_on_other_workers_imports(probe):
    run("", module="stockade.postgres.worker.main")
    assert run("print(len(bytearray(12 << 20)))", memory=32 << 20) == f"{12 << 20}\n"


def test_calls_go_on_after_the_fork_server_was_killed(start, tmp_path):
    session = start("filesystem", tmp_path)
    assert not session.call("write_file", path="first", content="").failed
    victims = [*filter(is_fork_server, descendants(session.process.pid)), *workers(session)]
    for pid in reversed(victims):
        os.kill(pid, signal.SIGKILL)
    eventually(lambda: not any(map(alive, victims)))
    assert "first" in session.call("list_directory", path=".").text


def test_workers_start_where_no_namespace_can_be_entered(start, tmp_path):
    """As under an AppArmor profile that denies capabilities to bubblewrap's children."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "grant").mkdir()
    wrapper = tmp_path / "bin/bwrap"
    real = shutil.which("bwrap")
    wrapper.write_text(
        f"#!{sys.executable} -IS\nimport os, sys\n"
        f"os.execv({real!r}, [word.replace('CAP_SYS_ADMIN', 'CAP_KILL') for word in sys.argv])\n"
    )
    wrapper.chmod(0o755)
    session = start("filesystem", tmp_path / "grant", env={"PATH": f"{wrapper.parent}:{os.environ['PATH']}"})
    assert not session.call("write_file", path="made", content="x").failed
    assert (tmp_path / "grant/made").read_text() == "x"
    assert {proc(pid, "comm")[:6] for pid in workers(session)} == {"python"}
