"""A server is asked to end by the end of its input, and what it then saves lands."""

from server_scripts import tools
from support import audit_lines, eventually, plant, programs_of, stockade


def end(session):
    session.process.stdin.close()
    assert session.process.wait(60) == 0


def test_what_it_saves_lands_and_can_be_undone(scripted, start, tmp_path):
    out = tmp_path / "out"
    session = start("serve", "--policy", scripted(tools() | {"saves": ["a", ".envrc"]}, write=["out"]))
    assert not session.call("give").failed and (out / "a").read_text() == ""
    end(session)
    assert (out / "a").read_text() == "saved" and not (out / ".envrc").exists() and "dropped: .envrc" in session.stderr
    *_, call, ending = audit_lines(tmp_path)
    assert "paths" not in call and ending["paths"] == [str(out / "a")] and ending["change"]
    assert [ending[key] for key in ("event", "tool", "trace_id")] == ["call", "give", call["trace_id"]]
    assert stockade("undo", "--yes", cwd=out).returncode == 0 and (out / "a").read_text() == ""


def test_a_save_that_is_cut_off_does_not_land(scripted, start, tmp_path):
    policy = scripted(tools() | {"saves": ["b"], "lingers": "a"}, write=["out"])
    out = plant(tmp_path, {"out/a": "old"}) / "out"
    session = start("serve", "--policy", policy)
    assert not session.call("give").failed
    end(session)
    assert (out / "a").read_text() == "old"
    assert (out / "b").read_text() == "saved" and "stay as they were: a." in session.stderr


def test_what_a_call_wrote_before_its_timeout_does_not_land(scripted, start, tmp_path):
    session = start("serve", "--policy", scripted(tools(), write=["out"], timeout=2))
    plant(tmp_path, {"out/a": "old"})
    assert "Timed out" in session.call("give", hang="a").text
    end(session)
    assert (tmp_path / "out/a").read_text() == "old"


def test_an_end_with_nothing_saved_adds_no_line(scripted, start, tmp_path):
    session = start("serve", "--policy", scripted(tools(), write=["out"]))
    session.call("give")
    end(session)
    assert [line["event"] for line in audit_lines(tmp_path)] == ["start", "call"]


def test_it_saves_when_stockade_is_terminated(scripted, start, tmp_path):
    session = start("serve", "--policy", scripted(tools() | {"saves": ["a"]}, write=["out"]))
    session.call("give")
    session.process.terminate()
    session.process.wait(60)
    assert (tmp_path / "out/a").read_text() == "saved"


def test_it_saves_before_a_changed_policy_starts_it_again(scripted, start):
    script = tools() | {"saves": ["a"]}
    session = start("serve", "--policy", scripted(script, write=["out"]))
    assert session.call("give", read="a").text == ""
    scripted(script, pin=False, write=["out"], timeout=99)
    eventually(lambda: "is in force" in session.stderr)
    assert session.call("give", read="a").text == "saved"


def test_what_it_saves_does_not_replace_what_the_person_wrote_since(scripted, start, tmp_path):
    session = start("serve", "--policy", scripted(tools() | {"saves": ["a", "b"]}, write=["out"]))
    session.call("give")
    plant(tmp_path, {"out/a": "mine"})
    end(session)
    assert [(tmp_path / "out" / name).read_text() for name in "ab"] == ["mine", "saved"]


def test_one_that_may_have_read_a_hidden_file_does_not_get_to_save(scripted, start, tmp_path):
    policy = scripted(tools() | {"saves": [f"{tmp_path}/kept"]}, write=["out", plant(tmp_path, {"kept": ""}) / "kept"])
    assert (tmp_path / "kept").read_text() == "saved"  # when it was pinned; a single file is written in place
    session = start("serve", "--policy", policy)
    session.call("give")
    plant(tmp_path, {"out/new/.env": "MARK"})
    eventually(lambda: not programs_of(session))
    assert (tmp_path / "kept").read_text() == "saved"
