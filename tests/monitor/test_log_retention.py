"""No line of the audit log goes before its time, and a start that has gone or changed is reported."""

import gzip
import json
import os
import re
import shutil
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from audit_logs import COMPATIBILITY, RELEASED, audit, fill
from stockade.monitor.audit import log_parts
from stockade.monitor.audit.chain import Start, chained, link_of
from stockade.monitor.audit.log_file import LogFile
from stockade.monitor.audit.log_retention import Full
from stockade.monitor.audit.reading import Log
from stockade_policy.model import Audit
from support import as_ordinary_user, eventually, plant, stockade, write_policy

DAY = 24 * 3600
SMALL = {"max_bytes": 600, "keep": 1}  # three lines to a file
CALL = json.loads(RELEASED.read_text().splitlines()[0]) | {"event": "call", "outcome": "ok"}


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log"


@pytest.fixture
def days_pass(monkeypatch):
    def days_pass(days):
        now = time.time() + days * DAY
        monkeypatch.setattr(time, "time", lambda: now)

    return days_pass


def older(log):
    return [next(iter(log.parent.glob(f"{Path(part).name}*"))) for part in log_parts.parts(str(log))]


def rewrite(path, change):
    read, write = (gzip.decompress, gzip.compress) if path.suffix == ".gz" else (bytes, bytes)
    path.write_bytes(write(change(read(path.read_bytes()))))


def records(log):
    code, output = audit("--verify", log)
    assert code == 0, output
    return tuple(map(int, re.search(r"records (\d+) to (\d+) are intact", output).groups()))


def copy_chain_of_8fe6fcf(log):
    shutil.copytree(COMPATIBILITY / "8fe6fcf/audit", log.parent, dirs_exist_ok=True)


def new(log, days_pass):
    fill(log, 12, **SMALL)


def after_expiry(log, days_pass):
    fill(log, 12, **SMALL)
    days_pass(31)
    fill(log, 12, **SMALL)
    assert records(log)[0] > 1


def after_unchained_lines(log, days_pass):
    shutil.copy(RELEASED, log)
    fill(log, 12, **SMALL)


def after_an_older_chain(log, days_pass):
    copy_chain_of_8fe6fcf(log)
    fill(log, 12, **SMALL)


def after_an_older_chain_that_rotated(log, days_pass):
    copy_chain_of_8fe6fcf(log)
    older(log)[0].unlink()
    fill(log, 12, **SMALL)


def without_chain(data):
    return re.sub(rb',("kept":\{[^}]*\},)?"seq":.*', b"}", data)


HISTORIES = (new, after_expiry, after_unchained_lines, after_an_older_chain, after_an_older_chain_that_rotated)
TAMPERINGS = {
    "stripped": lambda path: rewrite(path, lambda data: without_chain(data).replace(b"{", b'{"a":1,', 1)),
    "edited": lambda path: rewrite(path, lambda data: data.replace(b"{", b'{"a":1,', 1)),
    "a record before": lambda path: rewrite(path, lambda data: b'{"n":99}\n' + data),
    "junk before": lambda path: rewrite(path, lambda data: b"junk\n" + data),
    "a file before": lambda path: path.with_name("log.99").write_bytes(b'{"n":99}\n'),
    "first line gone": lambda path: rewrite(path, lambda data: data.partition(b"\n")[2]),
    "emptied": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-5]),
    "deleted": lambda path: path.unlink(),
    "all older files deleted": lambda path: [each.unlink() for each in path.parent.glob("log.*")],
}


@pytest.mark.parametrize("is_compressed", [True, False])
@pytest.mark.parametrize("tampering", TAMPERINGS)
@pytest.mark.parametrize("history", HISTORIES)
def test_a_changed_start_is_reported(log, days_pass, history, tampering, is_compressed):
    history(log, days_pass)
    assert {path.suffix for path in older(log)} == {".gz"}
    for path in () if is_compressed else older(log):
        path.with_suffix("").write_bytes(gzip.decompress(path.read_bytes()))
        path.unlink()
    code, output = audit("--verify", log)
    assert code == 0
    TAMPERINGS[tampering](older(log)[0])
    assert audit("--verify", log)[0] == 1
    fill(log, 7, **SMALL)  # a server that starts now does not take the forgery for the start
    was_deleted_as_expired = tampering == "a file before" and not list(log.parent.glob("log.99*"))
    assert audit("--verify", "--head", output.split()[-1], log)[0] == (0 if was_deleted_as_expired else 1)


@pytest.mark.parametrize("history", HISTORIES)
def test_an_added_line_cannot_excuse_an_early_deletion(log, days_pass, history):
    history(log, days_pass)
    for path in older(log)[:2]:
        path.unlink()
    first = log_parts.first_link(log_parts.parts(str(log))[0])
    head = link_of(log.read_bytes().splitlines()[-1])
    with open(log, "ab") as file:
        file.write(chained(b'{"n":0}', head, Start(first.seq), 0, is_first=False)[0] + b"\n")
    code, output = audit("--verify", "--head", head.hash, log)
    assert code == 1 and "before they had been kept" in output


@pytest.mark.parametrize("history", HISTORIES)
def test_lines_go_after_thirty_days_and_no_sooner(log, days_pass, history):
    history(log, days_pass)
    first, last = records(log)
    days_pass(29)
    fill(log, 30, **SMALL)
    assert records(log) == (first, last + 30)
    days_pass(2)
    fill(log, 4, **SMALL)
    assert last - 3 <= records(log)[0] <= last + 1 and "expired on" in audit("--verify", log)[1]


def test_the_newest_files_outlast_their_time(log, days_pass):
    fill(log, 30, max_bytes=600)
    days_pass(31)
    fill(log, 1, max_bytes=600)
    assert len(older(log)) == Audit().keep and records(log) == (16, 31)


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(1, 7), st.sampled_from([1, 30]), st.sampled_from([0, 2, 20])), max_size=6))
def test_no_server_deletes_a_line_that_another_would_keep(tmp_path_factory, steps):
    log = tmp_path_factory.mktemp("shared") / "log"
    now = time.time()
    due = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "time", lambda: now)
        for count, keep_days, idle_days in steps:
            now += idle_days * DAY
            due += [now + keep_days * DAY] * len(fill(log, count, keep_for=keep_days * DAY, **SMALL))
            first, last = records(log)
            assert last == len(due) and all(when <= now for when in due[: first - 1])


def test_an_older_chain_verifies_whole_before_and_after_a_server_adds_to_it(log):
    copy_chain_of_8fe6fcf(log)
    assert records(log) == (1, 8)
    calls = audit("--json", log)[1]
    head = audit("--verify", log)[1].split()[-1]
    fill(log, 3, CALL | {"time": "2099-01-01T00:00:00Z"}, **SMALL)
    assert records(log) == (1, 11) and audit("--verify", "--head", head, log)[0] == 0
    assert calls and audit("--json", log)[1].startswith(calls)


@pytest.mark.parametrize("tampering", ["stripped", "edited", "a record before", "junk before", "first line gone"])
def test_a_changed_start_of_an_older_chain_is_reported(log, tampering):
    copy_chain_of_8fe6fcf(log)
    TAMPERINGS[tampering](older(log)[0])
    assert audit("--verify", log)[0] == 1


class Crash(BaseException):
    pass


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_crash_at_any_step_loses_no_line(tmp_path, days_pass):
    """The line that is written rotates the log, lets files expire and has one compressed."""
    fill(tmp_path / "before/log", 9, **SMALL)
    days_pass(31)
    fill(tmp_path / "before/log", 3, **SMALL | {"keep": 9})
    for crash_at in range(1, 100):
        log = shutil.copytree(tmp_path / "before", tmp_path / str(crash_at)) / "log"
        steps = []

        def step(real, steps=steps, crash_at=crash_at):
            def run(*arguments, **options):
                steps.append(real.__name__)
                if len(steps) >= crash_at:
                    raise Crash
                return real(*arguments, **options)

            return run

        with pytest.MonkeyPatch.context() as patch, suppress(Crash):
            for name in ("open", "write", "rename", "unlink", "fsync", "utime"):
                patch.setattr(os, name, step(getattr(os, name)))
            fill(log, 1, **SMALL)
        first, last = records(log)
        assert first <= 7 and last == 12 + ("write" in steps[: crash_at - 1])
        fill(log, 4, **SMALL)
        assert records(log) == (7, last + 4) and {path.suffix for path in log.parent.glob("log.*")} == {".gz"}
        if len(steps) < crash_at:
            break
    assert steps.count("rename") == 2 and "unlink" in steps


def test_lines_are_written_while_a_file_is_compressed(log, monkeypatch):
    may_go_on = threading.Event()
    copy = shutil.copyfileobj
    monkeypatch.setattr(shutil, "copyfileobj", lambda *arguments: may_go_on.wait() and copy(*arguments))
    writer = LogFile(str(log))
    for _ in range(9):
        writer.append(b'{"n":0}', Audit(**SMALL))
    assert writer.tidying.is_alive() and records(log) == (1, 9)
    may_go_on.set()
    writer.tidying.join()
    assert records(log) == (1, 9) and older(log)[0].suffix == ".gz"


def test_a_reader_meets_each_line_once_though_the_log_rotates(log):
    lines = fill(log, 5, **SMALL)
    with closing(Log(str(log))) as reader:
        lines += fill(log, 5, **SMALL)
        read = [*reader.lines(None), *reader.further_lines(), *reader.further_lines()]
    assert [line.rstrip() for line in read] == lines


def test_a_full_log_takes_lines_again_once_some_have_expired(log, days_pass):
    with pytest.raises(Full):
        fill(log, 100, max_bytes=600, max_total=1000)
    _, last = records(log)
    days_pass(31)
    fill(log, 1, max_bytes=600, max_total=1000)
    assert records(log)[1] == last + 1


def test_a_flood_is_refused_and_erases_nothing(start, tmp_path):
    plant(tmp_path, {"src/a": "", "outside/a": ""})
    limits = {"path": "logs/audit.jsonl", "max_bytes": "2KB", "keep": 1, "max_total": "6KB"}
    policy = write_policy(tmp_path, files={"write": ["src"]}, audit=limits)
    session, log = start("filesystem", "--policy", policy), tmp_path / "logs/audit.jsonl"
    assert session.call("read_text_file", path=tmp_path / "outside/a").failed
    assert not session.call("write_file", path="b", content="").failed

    def is_full():
        eventually(lambda: all(path.suffix == ".gz" for path in log.parent.glob("audit.jsonl.*")))
        return session.call("read_text_file", path="a").failed and session.call("read_text_file", path="a").failed

    eventually(lambda: is_full() and is_full(), 60)
    size = log.stat().st_size
    refusal = session.call("write_file", path="c", content="").text
    assert "is full" in refusal and "raise audit.max_total" in refusal and not (tmp_path / "src/c").exists()
    assert log.stat().st_size == size and records(log)[0] == 1
    assert "outside/a" in audit(log, "--verdict", "deny")[1] and "1 ok" in audit(log, "--summary")[1]
    assert f"{tmp_path}/outside" in stockade("audit", "--suggest", "--policy", policy).stdout

    write_policy(tmp_path, files={"write": ["src"]}, audit=limits | {"max_total": "1MB"})
    eventually(lambda: not session.call("write_file", path="c", content="").failed)
    assert records(log)[0] == 1


def test_a_compressed_file_must_be_a_copy_of_its_plain_twin(log):
    fill(log, 12, **SMALL)
    packed = older(log)[0]
    lines = gzip.decompress(packed.read_bytes())
    packed.with_suffix("").write_bytes(lines)
    assert records(log) == (1, 12)
    packed.write_bytes(gzip.compress(lines.splitlines(keepends=True)[0]))  # a line came after it was compressed
    assert records(log) == (1, 12)
    for forged in (b'{"n":"forged"}\n', lines + b'{"n":"forged"}\n'):
        packed.write_bytes(gzip.compress(forged))
        code, output = audit("--verify", log)
        assert code == 1 and f"{packed} is no copy" in output


def test_one_rotated_file_is_not_taken_for_a_cut_log(log):
    fill(log, 12, **SMALL)
    code, output = audit("--verify", older(log)[1])
    assert code == 1 and "is one file of a log" in output and f"give {log}." in output and "removed" not in output


def test_only_a_missing_log_is_said_to_come_with_the_first_call(log):
    assert "The first call" in audit("--verify", log)[1]
    fill(log, 12, **SMALL)
    older(log)[0].chmod(0)
    done = stockade("audit", "--verify", log, prefix=as_ordinary_user(log.parent))
    assert done.returncode and "Permission denied" in done.stderr and "The first call" not in done.stderr
