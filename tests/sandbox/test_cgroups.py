import os
import sys

from stockade_sandbox import cgroups
from support import stockade, write_policy

CHILDREN = """
import os, time
for _ in range(6):
    if not os.fork():
        held = b"x" * (MEGABYTES << 20)
        time.sleep(0.7)
        os._exit(0)
print("survived:", sum(os.wait()[1] == 0 for _ in range(6)))
"""


def test_the_limit_covers_all_processes_or_doctor_says_that_it_does_not(start, tmp_path):
    (tmp_path / "p").mkdir()
    python = os.path.realpath(sys.executable)
    program = {"options": {"-c": "text"}, "memory": "100MB", "read": [sys.base_prefix]}
    policy = write_policy(tmp_path, files={"read": ["p"]}, command={"programs": {python: program}})
    session = start("command", "--policy", policy)
    small, large = (
        session.call("run_command", command=[python, "-c", CHILDREN.replace("MEGABYTES", size)]) for size in ("4", "50")
    )
    assert "survived: 6" in small.text
    if "cover a program's whole sandbox" in (said := stockade("doctor").stdout):
        assert "survived: 6" not in large.text and "together they ran out of memory" in large.notice
        left = list(cgroups.parents().memory.glob(f"stockade-{session.process.pid}-*"))
        assert len(left) <= 1  # the sandbox that waits for the next call
        session.process.terminate()
        session.process.wait()
        assert not any(group.exists() for group in left)
    else:
        assert "No cgroup is delegated" in said and "survived: 6" in large.text


def test_version_2_is_divided_only_when_we_are_alone_in_it(tmp_path):
    """On plain files, since a kernel has the memory controller in only one of the two versions."""
    (tmp_path / "cgroup.controllers").write_text("cpu memory pids\n")
    (tmp_path / "cgroup.subtree_control").write_text("\n")
    (tmp_path / "cgroup.procs").write_text(f"1\n{os.getpid()}\n")
    assert cgroups._version_2(tmp_path) is None and not (tmp_path / "stockade").exists()
    (tmp_path / "cgroup.procs").write_text(f"{os.getpid()}\n")
    group = cgroups.Group(cgroups._version_2(tmp_path))
    group.make(1000, 9)
    group.add(7)
    assert (tmp_path / "cgroup.subtree_control").read_text() == "+memory +pids"
    written = {path.name: path.read_text() for path in tmp_path.glob("stockade-*/*")}
    assert written == {"memory.max": "1000", "pids.max": "9", "cgroup.procs": "7"}
