import os
import sys

import pytest

from stockade_sandbox import cgroups, systemd
from support import eventually, plant, stockade, write_policy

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

        def groups():
            return list(cgroups.parents().memory.glob(f"stockade-{session.process.pid}-*"))

        eventually(lambda: len(groups()) <= 1)  # the sandbox that waits for the next call
        session.process.terminate()
        session.process.wait()
        assert not groups()
    else:
        assert "No cgroup is delegated" in said and "survived: 6" in large.text


def test_version_2_is_divided_only_when_we_are_alone_in_it(tmp_path, monkeypatch):
    """On plain files, since a kernel has the memory controller in only one of the two versions."""
    monkeypatch.setattr(systemd, "is_running", lambda: False)
    (tmp_path / "cgroup.controllers").write_text("cpu memory pids\n")
    (tmp_path / "cgroup.subtree_control").write_text("\n")
    (tmp_path / "cgroup.procs").write_text(f"1\n{os.getpid()}\n")
    assert cgroups._enable_child_groups(tmp_path) is None and not (tmp_path / "stockade").exists()
    (tmp_path / "cgroup.procs").write_text(f"{os.getpid()}\n")
    group = cgroups.Group(cgroups._enable_child_groups(tmp_path))
    group.make(1000, 9)
    group.add(7)
    assert (tmp_path / "cgroup.subtree_control").read_text() == "+memory +pids"
    written = {path.name: path.read_text() for path in tmp_path.glob("stockade-*/*")}
    assert written == {"memory.max": "1000", "pids.max": "9", "cgroup.procs": "7"}


USERS = "user.slice/user-1000.slice/user@1000.service/app.slice"


@pytest.fixture
def managed(tmp_path, monkeypatch):
    """Plain files in place of the groups, and scripts in place of systemd. `scripts/machine` runs the real ones."""

    def managed(unit, *, alone, delegated=False, memory="max"):
        files = {"cgroup.controllers": "memory pids", "cgroup.subtree_control": "", "cgroup.procs": f"{os.getpid()}\n"}
        plant(tmp_path / "model", files)
        own = files if alone else files | {"cgroup.procs": f"1\n{os.getpid()}\n"}
        plant(tmp_path / USERS / unit, own | {"memory.max": memory})
        scope = f'cp -r {tmp_path}/model "{tmp_path}/{USERS}/$8" && echo "0::/{USERS}/$8" >{tmp_path}/own && echo o'
        answer = f'case "$*" in *{unit}) echo {"yes" if delegated else "no"};; *) echo yes;; esac'
        plant(tmp_path, {"own": f"0::/{USERS}/{unit}\n", "busctl": f"#!/bin/sh\n{scope}\n"})
        plant(tmp_path, {"systemctl": f"#!/bin/sh\n{answer}\n"})
        for name in ("busctl", "systemctl"):
            (tmp_path / name).chmod(0o755)
        monkeypatch.setattr(cgroups, "ROOT", tmp_path)
        monkeypatch.setattr(cgroups, "OWN", tmp_path / "own")
        monkeypatch.setattr(systemd, "PROGRAMS", tmp_path)
        monkeypatch.setattr(systemd, "is_running", lambda: True)
        found = cgroups.inherited_parents.__wrapped__() or cgroups._move_to_own_scope()
        return found and found.memory.name

    return managed


def test_a_service_is_divided_if_it_is_delegated(managed):
    assert managed("agent.service", alone=True, delegated=True) == "agent.service"


@pytest.mark.parametrize("alone", [True, False])
def test_any_other_service_is_neither_divided_nor_left(managed, tmp_path, alone):
    assert managed("agent.service", alone=alone) is None
    assert not list(tmp_path.glob(f"{USERS}/**/stockade*"))


@pytest.mark.parametrize("unit", ["vte-spawn-1.scope", "app-code@1.service"])
def test_a_clients_group_is_left_for_a_scope(managed, tmp_path, unit):
    name = managed(unit, alone=False)
    assert name.startswith(f"stockade-{os.getpid()}-") and name.endswith(".scope")
    assert (tmp_path / USERS / name / "cgroup.subtree_control").read_text() == "+memory +pids"


def test_a_group_that_someone_has_limited_is_not_left(managed):
    assert managed("run-1.scope", alone=False, memory="8589934592") is None
