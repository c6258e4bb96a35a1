"""A name that becomes a link between the decision on it and its opening.

The handlers run in this process, with no sandbox, so that the swap falls at exactly that moment.
"""

import os
from contextlib import suppress

import pytest

from stockade.calls.tool import Approval, Failure
from stockade.filesystem.arguments import Copy, Write
from stockade.filesystem.worker.transfer import copy_file
from stockade.filesystem.worker.workspace import Workspace
from stockade.filesystem.worker.write import write_file
from stockade.history.steps import HistorySetup
from stockade.history.worker.store import History
from stockade_policy.files import Files, Grant
from stockade_policy.model import Limits
from support import plant, survey_of


@pytest.fixture
def grant(tmp_path):
    plant(tmp_path, {"grant/folder/notes": "ordinary", "outside/notes": "secret"})
    return tmp_path / "grant"


@pytest.fixture
def space(grant, tmp_path):
    files = Files((Grant(str(grant), write=True),), home=str(tmp_path / "home"))
    history = History(HistorySetup(str(tmp_path), (str(grant),), None))
    return Workspace(survey_of(files), Limits(), history, Approval())


def swap_for_link(path, target):
    path.rename(path.with_name("moved"))
    path.symlink_to(target)


def contents(folder):
    return {path.read_text() for path in folder.rglob("*") if path.is_file() and not path.is_symlink()}


def test_an_append_does_not_read_through_a_file_that_became_a_link(space, grant, tmp_path):
    notes = grant / "folder/notes"
    append = Write(path=str(notes), content="+", append=True)
    with space:
        write_file(space, append)()
    assert notes.read_text() == "ordinary+"

    with suppress(Failure), space:
        effect = write_file(space, append)
        swap_for_link(notes, tmp_path / "outside/notes")
        effect()
    assert notes.is_symlink()
    assert contents(grant) == {"ordinary+"}
    assert contents(tmp_path / "outside") == {"secret"}


def test_a_read_does_not_open_a_file_that_became_a_link(space, grant, tmp_path):
    notes = grant / "folder/notes"
    with space:
        place = space.locate(str(notes), "read")
        assert os.read(space.open_file(place)[0], 100) == b"ordinary"
        swap_for_link(notes, tmp_path / "outside/notes")
        seen = b""
        with suppress(OSError):
            seen = os.read(space.open_file(place)[0], 100)
    assert seen == b""


def test_a_copy_does_not_enter_a_folder_that_became_a_link(space, grant, tmp_path, monkeypatch):
    folder = grant / "folder"
    with space:
        copy_file(space, Copy(source=str(folder), destination=str(grant / "first")))()
    assert (grant / "first/notes").read_text() == "ordinary"

    # A copy looks at its source once more, then makes the new folder, and only then opens the source.
    mkdir = os.mkdir

    def mkdir_and_swap(*arguments, **options):
        mkdir(*arguments, **options)
        swap_for_link(folder, tmp_path / "outside")

    with suppress(Failure), space:
        effect = copy_file(space, Copy(source=str(folder), destination=str(grant / "second")))
        monkeypatch.setattr(os, "mkdir", mkdir_and_swap)
        effect()
    assert folder.is_symlink()
    assert contents(grant) == {"ordinary"}
    assert sorted(os.listdir(grant)) == ["first", "folder", "moved"]
