"""A wrapped server's write grant on a folder."""

import json

from support import eventually, plant, programs_of, stockade


def test_what_it_writes_lands_after_each_call_and_can_be_undone(wrap, start, tmp_path):
    out = tmp_path / "out"
    session = start("serve", "--policy", policy := wrap(write=["out"]))
    assert session.call("other_act", deed="write", target="a").notice == "The program changed a."
    plant(out, {"draft": "mine "})
    (out / "draft").rename(out / "a")
    assert session.call("other_act", deed="read", target="a").text == "mine "
    session.call("other_act", deed="write", target="a")
    assert "dropped: .envrc" in session.call("other_act", deed="write", target=".envrc").notice
    assert (out / "a").read_text() == "mine x" and not (out / ".envrc").exists()
    changes = json.loads(stockade("changes", "--json", cwd=out).stdout)
    assert [(change["tool"], change["not_undoable"]) for change in changes] == [("other_act", "")] * 2
    assert stockade("undo", "--yes", cwd=out).returncode == 0
    assert (out / "a").read_text() == "mine " == session.call("other_act", deed="read", target="a").text
    assert "other_act" in stockade("changes", "--policy", policy).stdout


def test_it_is_started_again_when_a_file_that_it_has_open_is_undone(wrap, start, tmp_path):
    out = tmp_path / "out"
    session = start("serve", "--policy", wrap(write=["out"]))
    for _ in range(2):
        session.call("other_act", deed="keep open", target="a")
    assert stockade("undo", "--yes", cwd=out).returncode == 0 and (out / "a").read_text() == "x"
    session.call("other_act", deed="keep open", target="a")
    assert (out / "a").read_text() == "xx"


def test_it_is_started_again_when_a_hidden_file_appears(wrap, start, tmp_path):
    session = start("serve", "--policy", wrap(write=["out"]))
    plant(tmp_path / "out", {"plain": "MARK"})
    assert session.call("other_act", deed="read", target="plain").text == "MARK"
    plant(tmp_path / "out", {".env": "MARK"})
    assert "No such file" in session.call("other_act", deed="read", target=".env").text
    plant(tmp_path / "out", {"new/.env": "MARK"})
    eventually(lambda: not programs_of(session))  # it does not wait for the next call


def test_it_does_not_see_a_login_that_the_person_adds(wrap, start, tmp_path):
    plant(tmp_path / "out", {".npmrc": "fund=false"})
    session = start("serve", "--policy", wrap(write=["out"]))
    assert session.call("other_act", deed="read", target=".npmrc").text == "fund=false"
    plant(tmp_path / "out", {".npmrc": "_authToken=MARK"})
    assert "No such file" in session.call("other_act", deed="read", target=".npmrc").text


def test_it_sees_a_login_that_is_granted_as_a_single_file(wrap, start, tmp_path):
    login = plant(tmp_path, {"logins/.npmrc": "_authToken=MARK"}) / "logins/.npmrc"
    session = start("serve", "--policy", wrap(read=["code", str(login)]))
    assert session.call("other_act", deed="read", target=str(login)).text == "_authToken=MARK"


def test_in_place_it_writes_directly_and_cannot_be_undone(wrap, start, tmp_path):
    session = start("serve", "--policy", policy := wrap(write=["out"], in_place=True))
    inode = (tmp_path / "out/a").stat().st_ino
    assert not session.call("other_act", deed="write", target="a").notice
    assert (tmp_path / "out/a").read_text() == "x" and (tmp_path / "out/a").stat().st_ino == inode
    assert "quarantine" in session.call("other_act", deed="write", target=".envrc").notice
    assert "not undoable: the server writes in place" in stockade("changes", "--policy", policy).stdout
