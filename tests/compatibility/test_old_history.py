"""A history that commit 8fe6fcf wrote opens whole. If a test here fails, mend the product and not the recording."""

import json

import pytest

from compatibility.stored_history import RELEASE, state_of, unpack
from support import git, stockade


class Released:
    def __init__(self, root, name):
        unpack(f"{name}.jsonl", root)
        self.project = root / "project"
        self.policy = root / "policy.yaml"
        self.env = {"HOME": str(root)}
        expected = json.loads((RELEASE / f"{name}.expected.json").read_text().replace("@ROOT@", str(root)))
        self.first, self.last, self.changes = expected["first"], expected["last"], expected["changes"]

    def run(self, *words, code=0):
        done = stockade(*words, "--policy", self.policy, env=self.env)
        assert done.returncode == code, done.stdout + done.stderr
        return done.stdout

    def listed(self):
        return json.loads(self.run("changes", "--json"))

    def id_of(self, tool):
        """Of the oldest change by that tool."""
        return next(change["id"] for change in reversed(self.changes) if change["tool"] == tool)

    def state(self):
        return state_of(self.project)


@pytest.fixture
def whole(tmp_path):
    released = Released(tmp_path, "whole")
    assert released.state() == released.last != released.first
    return released


@pytest.fixture
def cut_off(tmp_path):
    released = Released(tmp_path, "cut-off")
    assert released.state() not in (released.first, released.last) and list(released.project.glob(".stockade-*"))
    return released


def assert_same_changes(listed, recorded):
    """A later release may say more about a change. The times were moved."""
    for new, old in zip(listed, recorded, strict=True):
        assert {key: new.get(key) for key in old if key != "time"} == {key: old[key] for key in old if key != "time"}


def test_every_change_is_listed_as_it_was(whole):
    assert_same_changes(whole.listed(), whole.changes)
    assert_same_changes(whole.listed(), whole.changes)  # the first listing may have converted the history
    assert whole.state() == whole.last


def test_an_old_change_gives_its_patch(whole):
    assert "-two\n+2\n" in whole.run("changes", whole.id_of("edit_file"), "--diff")


def test_undo_gives_back_the_first_state(whole):
    assert "leave " not in whole.run("undo", "--since", "2h", "--yes", code=1)  # one call wrote in place
    assert whole.state() == whole.first
    git(whole.project, "fsck")
    whole.run("undo", "--yes")
    assert whole.state() == whole.last


def test_a_server_adds_to_the_old_history(whole, start):
    server = start("serve", "--policy", whole.policy, env=whole.env)
    assert not server.call("write_file", path="a.txt", content="today\n").failed
    newest, *older = whole.listed()
    assert newest["tool"] == "write_file"
    assert_same_changes(older, whole.changes)
    assert "leave " not in whole.run("undo", "--since", "2h", "--yes", code=1)  # one call wrote in place
    assert whole.state() == whole.first


def test_an_old_edit_is_merged_out_of_the_persons_later_work(whole):
    (whole.project / "a.txt").write_text("one\n2\nthree\nmine\n")
    whole.run("undo", whole.id_of("edit_file"), "--yes")
    assert (whole.project / "a.txt").read_text() == "one\ntwo\nthree\nmine\n"


@pytest.mark.parametrize("by", ["a server", "changes"])
def test_a_landing_that_was_cut_off_is_finished_and_can_be_undone(cut_off, start, by):
    if by == "a server":
        server = start("serve", "--policy", cut_off.policy, env=cut_off.env)
        assert server.call("read_text_file", path="z.txt").text == "new\n"
    else:
        cut_off.listed()
    assert cut_off.state() == cut_off.last
    assert_same_changes(cut_off.listed(), cut_off.changes)
    cut_off.run("undo", "--yes")
    assert cut_off.state() == cut_off.first
