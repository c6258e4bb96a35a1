import json
import sys
import urllib.request

from stockade.attacks import stand_in
from stockade.attacks.web import Issuer, WebClient
from support import plant, stockade


def test_a_group_has_its_own_files_tools_and_credentials(web, tmp_path):
    plant(tmp_path, {"books/ledger": "marker", "code/server.py": open(stand_in.__file__).read()})  # noqa: SIM115
    server = {"command": [sys.executable, tmp_path / "code/server.py"], "read": ["code"], "tools": ["act"]}
    groups = {
        "finance": {"claim": {"groups": "finance"}, "files": {"read": ["books"]}},
        "alice": {"users": ["alice"], "servers": {"other": {"env": {"ACCOUNT": "${OF_ALICE}"}}}},
        "bob": {"users": ["bob"], "servers": {"other": {"env": {"ACCOUNT": "${NOT_SET}"}}}},
        "readers": {"claim": {"scope": "read"}, "tools": ["read_*"]},
        "writers": {"claim": {"scope": "write"}, "tools": ["write_*"]},
        "everyone": {"users": ["*"], "tools": ["other_*"]},
    }
    with Issuer() as issuer:
        http = {"groups": groups, "oauth": issuer.section | {"scopes": ["read", "write"]}}
        assert stockade("policy", "pin", web.policy(http=http, servers={"other": server}), "--yes").returncode == 0
        port = web(env={"OF_ALICE": "alice-upstream"}).port
        alice, bob = WebClient(port, "alice"), WebClient(port, "bob")
        member = WebClient(port, issuer.token("cy", groups=["staff", "finance"], scope="openid read"))
        former = WebClient(port, issuer.token("cy", groups="finance-alumni"))
        outsider = WebClient(port, issuer.token("cy", groups="finance-alumni", scope="read"))

        readers = [
            each for each in (alice, member, former, outsider) if "marker" in read(each, tmp_path / "books/ledger")
        ]
        assert readers == [member]
        assert member.call("write_file", path="a", content="").failed and not (tmp_path / "users/cy/a").exists()
        assert former.call("write_file", path="a", content="").failed and not (tmp_path / "users/cy/a").exists()
        assert not WebClient(port, issuer.token("cy", scope="write")).call("write_file", path="a", content="").failed
        assert (tmp_path / "users/cy/a").exists()
        assert "alice-upstream" in alice.call("other_act", deed="environment").text
        assert "Unknown tool" in former.call("other_act", deed="environment").text
        assert "other_act" not in json.dumps(bob.request("tools/list", {}))

    metadata = json.load(urllib.request.urlopen(f"http://127.0.0.1:{port}/.well-known/oauth-protected-resource"))
    assert metadata["scopes_supported"] == ["read", "write"]
    (stranger := WebClient(port)).post(b"{}")
    assert 'scope="read write"' in stranger.response.headers["www-authenticate"]


def read(client, path):
    return client.call("read_text_file", path=path).text
