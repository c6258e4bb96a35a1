"""The audit log shows tampering."""

import fcntl
import json
import socket
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from audit_logs import RELEASED, audit, fill
from stockade.monitor.audit.chain import hash_of
from support import audit_lines, on_a_machine_with, plant, write_policy


@pytest.fixture(scope="module")
def lines(tmp_path_factory):
    return fill(tmp_path_factory.mktemp("chain") / "log", 6)


def verdict(folder, lines, *options):
    (folder / "log").write_bytes(b"".join(line + b"\n" for line in lines))
    return audit("--verify", folder / "log", *options)


def rehashed(line):
    return line[:-66] + hash_of(line).encode() + b'"}'


@pytest.mark.parametrize(
    ("tamper", "said"),
    [
        (lambda a: [*a[:2], a[2].replace(b'"n":2', b'"n":9'), *a[3:]], "log:3 was changed"),
        (lambda a: [*a[:2], rehashed(a[2].replace(b'"n":2', b'"n":9')), *a[3:]], "log:3 was changed"),
        (lambda a: [*a[:2], b"junk", *a[3:]], "log:3 was changed"),
        (lambda a: [*a[:2], *a[4:]], "Records 3 to 4 were removed before"),
        (lambda a: a[1:], "removed or changed before"),
        (lambda a: [a[0], *a[2:], a[1]], "log:2 is out of order: record 2 belongs here"),
        (lambda a: [*a, a[1]], "log:7 was moved or repeated"),
        (lambda a: [*a[:2], b'{"n":9}', *a[2:]], "log:3 is not chained"),
    ],
)
def test_the_first_fault_is_named(lines, tmp_path, tamper, said):
    code, output = verdict(tmp_path, tamper(lines))
    assert code == 1 and said in output


@given(st.integers(0, 5), st.integers(0, 220), st.sampled_from([b"", b"0", b"x", b"\n", b'"', b"  "]))
def test_any_edit_is_noticed(lines, tmp_path_factory, number, place, new):
    line = lines[number]
    edited = line[:place] + new + line[place + 1 :]
    code, _ = verdict(tmp_path_factory.getbasetemp(), [*lines[:number], edited, *lines[number + 1 :]])
    assert code == 1 or edited.strip(b"\n") == line


def test_a_kept_head_shows_a_cut_end(lines, tmp_path):
    code, output = verdict(tmp_path, lines)
    head = output.split()[-1]
    assert code == 0 and head == json.loads(lines[-1])["hash"]
    assert verdict(tmp_path, lines, "--head", head)[0] == 0 and verdict(tmp_path, lines[:-1])[0] == 0
    assert verdict(tmp_path, lines[:-1], "--head", head)[0] == 1


def test_the_chain_crosses_rotation_old_lines_and_a_crash(tmp_path):
    log = tmp_path / "log"
    log.write_bytes(RELEASED.read_bytes())
    assert audit("--verify", log)[0] == 0 and "not chained" in audit("--verify", log)[1]
    fill(log, 2)
    with open(log, "ab") as file:
        file.write(b'{"n":')
    fill(log, 2)
    assert "records 1 to 4 are intact" in audit("--verify", log)[1]
    fill(log, 20, max_bytes=500)
    assert "records 1 to 24 are intact" in audit("--verify", *tmp_path.glob("log*"))[1]
    sorted(tmp_path.glob("log.*"))[2].unlink()
    assert "removed before" in audit("--verify", log)[1]


def test_a_reader_that_holds_the_lock_keeps_no_line_out(tmp_path, monkeypatch):
    monkeypatch.setattr("stockade.monitor.audit.log_file.LOCK_SECONDS", 0.01)
    fill(tmp_path / "log", 1)
    with open(tmp_path / "log") as reader:
        fcntl.flock(reader, fcntl.LOCK_SH)
        fill(tmp_path / "log", 2)
    assert "records 1 to 3 are intact" in audit("--verify", tmp_path / "log")[1]


def test_several_logs_by_project_and_time(start, tmp_path):
    for name in ("shop", "blog"):
        plant(tmp_path / name, {f"src/{name}.txt": ""})
        session = start("filesystem", "--policy", write_policy(tmp_path / name, files={"read": ["src"]}))
        for _ in range(2):
            session.call("read_text_file", path=f"{name}.txt")
    shop, blog = (audit_lines(tmp_path / name) for name in ("shop", "blog"))
    assert shop[0]["client"] and shop[0]["connection"] == shop[1]["connection"] != blog[0]["connection"]
    logs = list(tmp_path.glob("*/audit.jsonl"))
    old = shop[0] | {"time": (datetime.now(UTC) - timedelta(days=3)).isoformat(), "trace_id": "old"}
    logs.append(plant(tmp_path, {"old.jsonl": json.dumps(old) + "\n"}) / "old.jsonl")
    for since, count in (("yesterday", 4), ("2 hours ago", 4), ("1w", 5)):
        assert len(audit(*logs, "--since", since)[1].splitlines()) == count
    shown = audit(*logs, "--project", tmp_path / "blog")[1]
    assert shown.count("blog.txt") == 2 and "shop" not in shown


def test_the_system_log_gets_each_line_or_no_call_runs(start, tmp_path):
    (tmp_path / "src").mkdir()
    policy = write_policy(tmp_path, files={"write": ["src"]}, audit={"path": "audit.jsonl", "syslog": True})
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as daemon:
        daemon.bind(str(tmp_path / "socket"))
        session = start("filesystem", "--policy", policy, prefix=on_a_machine_with(log=tmp_path / "socket"))
        assert not session.call("write_file", path="a", content="").failed
        heard = [daemon.recv(9999, socket.MSG_DONTWAIT) for _ in range(2)]
    assert [json.loads(each.partition(b"]: ")[2]) for each in heard] == audit_lines(tmp_path)
    assert "audit.syslog" in session.call("write_file", path="b", content="").text
    assert not (tmp_path / "src/b").exists()
