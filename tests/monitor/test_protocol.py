import asyncio
import json
import os
import subprocess
from pathlib import Path

import mcp_types as types
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stockade import __version__
from stockade.attacks.session import Session
from stockade.calls.schema import definition
from stockade.meta_tools.plan import MetaTools
from stockade.protocol import wire
from stockade.registry import SERVERS, service_class
from support import STOCKADE, connect, peak_megabytes, plant, sdk, write_policy

MODERN = {
    "io.modelcontextprotocol/protocolVersion": "2026-07-28",
    "io.modelcontextprotocol/clientCapabilities": {},
}


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    with connect("filesystem", plant(tmp_path_factory.mktemp("protocol"), {"a": "text"})) as session:
        yield session


@pytest.mark.parametrize(("mode", "version"), [("legacy", "2025-11-25"), ("auto", "2026-07-28")])
def test_the_official_client_works_on_both_versions(tmp_path, mode, version):
    plant(tmp_path, {"a.txt": "text", "b.png": b"\x89PNG"})

    async def main():
        async with sdk("filesystem", tmp_path, mode=mode) as client:
            assert (client.protocol_version, client.server_info.version) == (version, __version__)
            assert len((await client.list_tools()).tools) == 16
            result = await client.call_tool("read_text_file", {"path": "a.txt"})
            assert (result.content[0].text, result.structured_content) == ("text", {"content": "text"})
            assert (await client.call_tool("read_media_file", {"path": "b.png"})).content[0].data == "iVBORw=="
            assert (await client.call_tool("read_text_file", {"path": "/etc/passwd"})).is_error

    asyncio.run(main())


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("mode", ["legacy", "auto"])
def test_roots_count_only_with_the_flag_and_no_other_grant(tmp_path, mode):
    plant(tmp_path, {"my root/a": "from the root", "other/b": ""})

    async def roots(context):
        return types.ListRootsResult(roots=[types.Root(uri=(tmp_path / "my root").as_uri())])

    async def read(*arguments):
        async with sdk("filesystem", *arguments, mode=mode, list_roots_callback=roots) as client:
            return (await client.call_tool("read_text_file", {"path": f"{tmp_path}/my root/a"})).content[0].text

    assert asyncio.run(read("--trust-roots")) == "from the root"
    assert "--trust-roots" in asyncio.run(read())
    assert "outside" in asyncio.run(read("--trust-roots", tmp_path / "other"))


def test_a_client_may_probe_and_then_shake_hands(tmp_path):
    with Session([*STOCKADE, "filesystem", str(tmp_path)]) as session:
        assert "2026-07-28" in session.request("server/discover", {"_meta": MODERN})["result"]["supportedVersions"]
        assert session.initialize()["result"]["protocolVersion"] == "2025-11-25"
        assert not session.call("list_directory", path=".").failed


@pytest.mark.parametrize(
    "service", [s for s in (*map(service_class, SERVERS), MetaTools) if s.tools], ids=lambda s: s.name
)
def test_tool_schemas_match_the_snapshot(service):
    """A difference here may break clients. If it is meant, run with UPDATE_SNAPSHOTS=1."""
    path = Path(__file__).with_name("schemas") / f"{service.name}.jsonl"
    text = "".join(json.dumps(definition(tool)) + "\n" for tool in service.tools.values())
    if os.environ.get("UPDATE_SNAPSHOTS"):
        path.write_text(text)
    assert text == path.read_text()
    assert not any(word in text for word in ("$schema", "$ref", "anyOf", "oneOf"))


CALL = b'{"jsonrpc":"2.0","id":"x","method":"tools/call","params":{"name":"read_file","arguments":{"path":%b}}}'


@pytest.mark.parametrize(
    ("line", "request_id", "code"),
    [
        (b"not json", None, -32700),
        (CALL % b'"\xff"', "x", -32700),
        (CALL % b'"\\ud800"', "x", -32700),
        (CALL % b"NaN", "x", -32700),
        (CALL % (b"[" * 100_000 + b"]" * 100_000), "x", -32600),
        (CALL % (b"[" + b"{}," * 2_000_000 + b"1]"), "x", -32600),
        (b'{"method":"ping","params":{"a":"%b"},"jsonrpc":"2.0","id":7000}' % (b"a" * 17_000_000), 7000, -32600),
        (b"[]", None, -32600),
        (b'{"jsonrpc":"2.0","id":null,"method":"ping"}', None, -32600),
        (b'{"id":"x","method":"ping"}', "x", -32600),
        (b'{"jsonrpc":"2.0","id":"x","method":"nope"}', "x", -32601),
        (b'{"jsonrpc":"2.0","id":"x","method":"tools/call","params":{"name":"nope"}}', "x", -32602),
    ],
    ids=range(12),
)
def test_a_bad_message_gets_an_error_and_the_server_carries_on(session, line, request_id, code):
    session.write(line + b"\n")
    assert session.wait(request_id)["error"]["code"] == code
    assert session.call("read_file", path="a").text == "text"


@pytest.mark.usefixtures("real_start")
def test_a_huge_line_takes_bounded_memory(start, tmp_path):
    session = start("filesystem", tmp_path)
    before = peak_megabytes(session.process.pid)
    for _ in range(200):
        session.write(b"a" * (1 << 20))
    session.write(b"\n")
    assert "limits.request_bytes" in session.wait(None)["error"]["message"]
    assert peak_megabytes(session.process.pid) < before + 40


@given(st.recursive(st.text('"\\[]{},a'), lambda inner: st.lists(inner, max_size=3), max_leaves=8), st.integers(0, 70))
def test_depth_is_counted_outside_strings_only(value, wraps):
    def depth(item):
        return 1 + max(map(depth, item), default=0) if isinstance(item, list) else 0

    for _ in range(wraps):
        value = [value]
    assert bool(wire._too_complex(json.dumps(value).encode())) == (depth(value) > wire.MAX_DEPTH)


def test_arguments_are_strict_but_accept_what_clients_send(session):
    assert session.call("read_file", path="a", head=1.0, tail=None).text == "text"
    assert "Did you mean 'head'?" in session.call("read_file", path="a", Head=1).text
    assert "`head`" in session.call("read_file", path="a", head=-1).text
    assert "`path`" in session.call("read_file").text
    assert "Did you mean 'oldText'?" in session.call("edit_file", path="a", edits=[{"old_text": "t"}]).text


@pytest.mark.usefixtures("real_start")
def test_a_piped_script_gets_its_replies_and_stdout_is_only_protocol(tmp_path):
    policy = write_policy(plant(tmp_path, {"a": "text"}), files={"read": [".", "gone"]}, sandbox=False)
    call = {"name": "read_file", "arguments": {"path": "a"}, "_meta": MODERN}
    line = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call})
    done = subprocess.run([*STOCKADE, "filesystem", "--policy", policy], input=line, capture_output=True, text=True)
    assert json.loads(done.stdout)["result"]["content"][0]["text"] == "text"
    warnings = [json.loads(line)["message"] for line in done.stderr.splitlines()]
    assert len(warnings) == 2 and "gone does not exist" in warnings[0] and "sandbox is off" in warnings[1]
