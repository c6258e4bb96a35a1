import os
import shutil

import pytest

from support import alive, descendants, eventually, plant, stockade, write_policy


def test_a_linked_grant_works_under_both_spellings(start, tmp_path):
    plant(tmp_path, {"real/a": "A", "other/b": "B"})
    (tmp_path / "alias").symlink_to("real")
    (tmp_path / "real/across").symlink_to(tmp_path / "other/b")
    (tmp_path / "other/back").symlink_to(tmp_path / "alias/a")
    session = start("filesystem", tmp_path / "alias", tmp_path / "other")
    for path, text in {"alias/a": "A", "real/a": "A", "alias/across": "B", "other/back": "A"}.items():
        assert session.call("read_text_file", path=tmp_path / path).text == text


def test_a_missing_directory_warns_and_none_at_all_is_an_error(start, tmp_path):
    session = start("filesystem", tmp_path / "gone", tmp_path)
    assert session.call("list_allowed_directories").text == f"Allowed directories:\n{tmp_path}"
    assert "gone does not exist" in session.stderr
    assert stockade("filesystem", tmp_path / "gone").returncode == 2


def test_read_only_and_the_tools_that_need_a_policy(start, tmp_path):
    plant(tmp_path, {"a": "A"})
    reader, writer = start("filesystem", tmp_path, "--read-only"), start("filesystem", tmp_path)
    assert all(tool["annotations"]["readOnlyHint"] for tool in reader.tools().values())
    assert reader.call("write_file", path="a", content="B").text.startswith("Access denied")
    assert "delete_file" not in writer.tools() and "policy file" in writer.call("delete_file", path="a").text
    assert (tmp_path / "a").read_text() == "A"
    assert not writer.call("write_file", path="a", content="B").failed


def test_directories_narrow_a_policy_and_cannot_widen_it(start, tmp_path):
    plant(tmp_path, {"app/src/a": "A", "app/src/key": "K", "app/b": "B"})
    policy = write_policy(tmp_path, files={"write": ["app"], "hide": ["/src/key"]})
    session = start("filesystem", tmp_path / "app/src", env={"STOCKADE_POLICY": str(policy)})
    assert [session.call("read_text_file", path=path).failed for path in ("a", "key", "../b")] == [False, True, True]
    done = stockade("filesystem", tmp_path, "--policy", policy)
    assert done.returncode == 2 and "outside the policy's grants" in done.stderr


def test_guarded_paths_that_are_missing_or_links_leave_no_placeholder(start, tmp_path):
    plant(tmp_path, {"app/real/x": "X"})
    (tmp_path / "app/linked").symlink_to("real")
    (tmp_path / "app/.stockade").symlink_to("nowhere")
    files = {"write": ["app"], "read": ["app/later"], "hide": ["gone/"], "protect": ["linked/", "absent.txt"]}
    session = start("filesystem", "--policy", write_policy(tmp_path, files=files))
    assert session.call("read_text_file", path="linked/x").text == "X"
    for path in ("linked/x", "real/x", "absent.txt"):
        assert session.call("write_file", path=path, content="").text.startswith("Access denied")
    for path in ("gone", "later"):
        assert session.call("create_directory", path=path).text.startswith("Access denied")
    assert sorted(os.listdir(tmp_path / "app")) == [".stockade", "linked", "real"]


def test_a_refusal_does_not_tell_what_exists_outside(start, tmp_path):
    plant(tmp_path, {"app/a": "", "there": ""})
    session = start("filesystem", tmp_path / "app")
    there, absent = (session.call("get_file_info", path=f"../{name}").text for name in ("there", "absent"))
    assert there.replace("there", "absent") == absent and f"Allowed directories: {tmp_path}/app" in absent


def test_a_grant_that_is_made_anew_is_seen_anew(start, tmp_path):
    session = start("filesystem", plant(tmp_path / "app", {"a": "old"}))
    assert session.call("read_text_file", path="a").text == "old"
    shutil.rmtree(tmp_path / "app")
    plant(tmp_path / "app", {"a": "new"})
    assert session.call("read_text_file", path="a").text == "new"


@pytest.mark.usefixtures("real_start")
def test_when_the_client_goes_everything_ends(start, tmp_path):
    session = start("filesystem", tmp_path)
    assert not session.call("list_directory", path=".").failed
    pids = descendants(session.process.pid)
    session.process.stdin.close()
    assert session.process.wait(10) == 0
    eventually(lambda: not any(map(alive, pids)))


def test_the_demo():
    done = stockade("demo")
    assert done.returncode == 0 and "Access denied" in done.stdout, done
