"""Calls, servers and the person at work on the same files."""

import codecs
import os
import resource
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from stockade.attacks.session import Result
from stockade.calls.tool import Approval, Failure
from stockade.filesystem.arguments import Change, Edit, Write
from stockade.filesystem.worker.workspace import Workspace
from stockade.filesystem.worker.write import edit_file, write_file
from stockade.history import descriptions
from stockade.history.steps import HistorySetup
from stockade.history.worker import disk
from stockade.history.worker.entries import Entry
from stockade.history.worker.git_steps import GitFiles, GitPart
from stockade.history.worker.landing import Landing
from stockade.history.worker.stage import ChangedMeanwhile
from stockade.history.worker.store import History
from stockade_policy import model
from stockade_policy.files import Files, Grant
from stockade_policy.model import Limits
from support import plant, survey_of


def test_the_edits_and_appends_of_two_servers_and_the_person_all_land(desk):
    desk.repo.write({"edited": "".join(f"<{number}>\n" for number in range(200)), "log": ""})
    sessions = [desk.serve(), desk.connect()]
    calls = []
    for number in range(200):
        session = sessions[number % 2]
        edit = {"oldText": f"<{number}>", "newText": f"[{number}]"}
        calls.append((session, session.begin_call("edit_file", path="edited", edits=[edit])))
        calls.append((session, session.begin_call("write_file", path="log", content=f"{number}\n", append=True)))
    with open(desk.project / "log", "a", buffering=1) as log:
        for number, (session, request) in enumerate(calls):
            assert not Result(session.wait(request)).failed
            log.write(f"{1000 + number}\n")
    assert (desk.project / "edited").read_text() == "".join(f"[{number}]\n" for number in range(200))
    assert sorted(map(int, (desk.project / "log").read_text().split())) == [*range(200), *range(1000, 1400)]


def test_an_append_to_utf16_is_refused_and_one_to_a_large_log_can_be_cut_out_again(desk):
    wide = codecs.BOM_UTF16_LE + "line\n".encode("utf-16-le")
    desk.repo.write({"wide": wide, "log": "x" * (2 << 20)})
    assert "UTF-16" in desk.serve().call("write_file", path="wide", content="more", append=True).text
    assert (desk.project / "wide").read_bytes() == wide
    desk.ok("write_file", path="log", content="agent", append=True)
    with open(desk.project / "log", "a") as log:
        log.write("later")
    desk.undo()
    assert (desk.project / "log").read_text() == "x" * (2 << 20) + "later"


def test_small_calls_do_not_wait_for_long_ones(desk):
    with open(desk.project / "huge", "w") as file:
        file.write("text\n" * 20_000)
        file.truncate(1 << 40)
    session = desk.serve()
    searches = [session.begin_call("search_text", path="huge", pattern="absent") for _ in range(10)]
    assert desk.ok("read_text_file", path="a.txt").text == "one\n"
    assert not any(line for line in (desk.folder / "audit.jsonl").read_text().splitlines() if "search_text" in line)
    for search in searches:
        session.cancel(search)


def test_many_commands_at_once_queue_up_within_few_descriptors(desk):
    session = desk.serve()
    resource.prlimit(session.process.pid, resource.RLIMIT_NOFILE, (256, 256))
    calls = [session.begin_call("run_command", command=["bash", "-c", f"echo {number}"]) for number in range(100)]
    assert [Result(session.wait(call)).text.split()[-1] for call in calls] == [str(number) for number in range(100)]


def test_a_save_between_an_edits_reading_and_its_landing_is_kept(tmp_path):
    """The handler runs in this process, so that the save falls at exactly that moment."""
    path = plant(tmp_path, {"grant/notes": "one\ntwo\n"}) / "grant/notes"
    history = History(HistorySetup(str(tmp_path), (str(path.parent),), None))
    with Workspace(survey_of(Files((Grant(str(path.parent), write=True),))), Limits(), history, Approval()) as space:
        edit = edit_file(space, Edit(path=str(path), edits=(Change(old_text="one", new_text="agent"),)))
        path.write_text("one\ntwo\nmine\n")
        edit()
        assert path.read_text() == "agent\ntwo\nmine\n"

        write = write_file(space, Write(path=str(path), content="agent"))
        path.write_text("mine again")
        with pytest.raises(Failure, match="changed by someone else"):
            write()
    assert path.read_text() == "mine again" and os.listdir(path.parent) == ["notes"]


@pytest.mark.parametrize("lenient", [False, True])
def test_the_record_has_the_git_part_just_if_that_has_landed(tmp_path, lenient):
    """The person saves one of two files once the change is on record."""
    grant = plant(tmp_path / "grant", {"saved": "old", "other": "old", ".git/HEAD": "old"})
    history = History(HistorySetup(str(tmp_path), (str(grant),), model.History()))
    with Landing(history, Approval(change="id", tool="git_checkout"), lenient=lenient) as landing:
        holder = plant(Path(landing.empty_holder(str(grant))), {"saved": "new", "other": "new", ".git/HEAD": "new"})
        *entries, head = (
            Entry(str(grant / name), disk.state_of(str(grant / name)), disk.state_of(str(holder / name)))
            for name in ("other", "saved", ".git/HEAD")
        )
        git = GitPart(
            [GitFiles(str(grant / ".git"), {str(grant / ".git"): str(holder / ".git")}, [head], [])], b"record"
        )
        entries = landing.prepare(entries, str, git)
        (grant / "saved").write_text("the person's")
        with suppress(ChangedMeanwhile):
            landing.land(entries, {str(grant): str(holder)}, git=git)
    assert [(grant / name).read_text() for name in ("other", ".git/HEAD")] == ["new" if lenient else "old"] * 2
    assert history.run("SELECT items, git FROM changes") == ([(1, b"record")] if lenient else [])


def test_a_description_is_read_again_only_when_it_has_been_replaced(desk, monkeypatch):
    desk.serve()
    desk.ok("write_file", path="new", content="")
    [description] = desk.history.glob("*.json")
    policy = SimpleNamespace(state_folder=str(desk.history.parent))
    reads = mock.Mock(wraps=descriptions._read)
    monkeypatch.setattr(descriptions, "_read", reads)
    for _ in range(3):
        assert list(descriptions.overlapping(policy, [str(desk.project)])) == [str(description.with_suffix(""))]
    assert reads.call_count == 1
    description.write_text(description.read_text().replace(str(desk.project), "/elsewhere"))
    assert list(descriptions.overlapping(policy, [str(desk.project)])) == []
