from stockade.attacks.web import WebClient
from support import stockade


def test_each_user_has_a_history_of_their_own(web, tmp_path):
    server = web()
    for name in ("alice", "bob"):
        assert not WebClient(server.port, name).call("write_file", path="notes", content=name).failed
    policy = ("--policy", tmp_path / "policy.yaml")
    assert "which --user chooses: " in stockade("changes", *policy).stdout
    assert stockade("undo", "--yes", "--user", "alice", *policy).returncode == 0
    assert not (tmp_path / "users/alice/notes").exists() and (tmp_path / "users/bob/notes").read_text() == "bob"
