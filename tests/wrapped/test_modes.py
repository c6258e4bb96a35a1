import asyncio
import json

import mcp_types as types
import pytest

from databases import SHOP
from stockade.attacks.session import YES, Result
from support import audit_lines, eventually, plant, sdk, stockade, write_policy


@pytest.fixture
def policy(tmp_path):
    plant(tmp_path, {"p/a": "text", "p/big": "x" * 500_000, "p/.env": ""})

    def policy(mode, **keys):
        tools = {"mode": mode, "deny": ["delete_file"], "confirm": ["create_directory"]}
        return write_policy(tmp_path, files={"write": ["p"]}, filesystem={}, git={}, tools=tools, **keys)

    return policy


def test_search_mode(policy, start, tmp_path):
    session = start("serve", "--policy", policy("search"))
    assert list(session.tools()) == ["search_tools", "call_tool"]
    first = json.loads(session.call("search_tools", query='renaming "a" (file)*').text.splitlines()[0])
    assert first["name"] == "move_file" and "source" in first["inputSchema"]["properties"]
    assert "delete_file" not in session.call("search_tools", query="delete_file", detail="names").text
    assert session.call("search_tools", query="git_log", detail="descriptions").text.startswith("git_log: ")
    assert session.call("call_tool", name="read_file", arguments={"path": "a"}).text == "text"
    assert "tools.deny" in session.call("call_tool", name="delete_file", arguments={"path": "a"}).text
    assert "must confirm" in session.call("call_tool", name="create_directory", arguments={"path": "d"}).text
    assert audit_lines(tmp_path)[-1]["tool"] == "create_directory"
    assert (tmp_path / "p/a").exists() and not (tmp_path / "p/d").exists()


def test_code_mode_gives_values_and_audits_each_call(policy, start, tmp_path, cluster):
    name = cluster.database(SHOP)
    sections = {"postgres": {"databases": {"shop": {"url": cluster.url(name, name), "max_rows": 900}}}}
    session = start("serve", "--policy", policy("code", command={"programs": {"false": {}}}, **sections))
    assert list(session.tools()) == ["search_tools", "execute_code"]
    assert session.call("search_tools", query="query").text.startswith(
        "async def query(*, sql: str, params: list[Any] = ..."
    )
    code = """
import asyncio, json, re, math, datetime
page = query(sql="table orders", offset=0)
big, rows, ran = await asyncio.gather(read_file(path="big"), page, run_command(command=["false"]))
try:
    await read_file(path=".env")
except PermissionError:
    print("refused")
len(big), len(rows), rows[0]["id"], ran["exit_code"]
"""
    result = session.call("execute_code", code=code)
    assert result.text == "refused\n(500000, 900, 1, 1)" and "Cut after 900 rows" in result.notice
    inner = [line for line in audit_lines(tmp_path) if line.get("inner")]
    assert len(inner) == 4 and len({line["trace_id"] for line in inner}) == 1


def test_an_error_gives_its_line_and_the_changes_so_far(policy, start):
    session = start("serve", "--policy", policy("code", limits={"timeouts": {"long": 2}}))
    result = session.call("execute_code", code="await write_file(path='b', content='')\nprint('so far')\n1 / 0")
    assert result.failed and "line 3" in result.text and "so far" in result.text
    assert 'had already run: write_file({"path": "b"' in result.notice
    assert "line 1" in session.call("execute_code", code="def").text
    assert "keyword arguments" in session.call("execute_code", code="await read_file('a')").text
    late = session.call("execute_code", code="await write_file(path='c', content='')\nwhile True: pass")
    assert "Timed out" in late.text and "write_file" in late.notice


@pytest.mark.parametrize("mode", ["legacy", "auto"])
def test_a_script_waits_for_the_person_and_runs_once(policy, tmp_path, mode):
    async def person(context, params):
        return types.ElicitResult(**YES) if "yes" in params.message else types.ElicitResult(action="decline")

    async def main():
        code = "await write_file(path='a', content='!', append=True)\nawait create_directory(path='yes')\n"
        async with sdk("serve", "--policy", policy("code"), mode=mode, elicitation_callback=person) as client:
            return await client.call_tool("execute_code", {"code": code + "await create_directory(path='no')"})

    assert "did not confirm" in asyncio.run(main()).content[0].text
    assert (
        (tmp_path / "p/a").read_text() == "text!" and (tmp_path / "p/yes").exists() and not (tmp_path / "p/no").exists()
    )


def test_the_token_budget(policy):
    many, few = (stockade("policy", "check", policy(mode, limits={"tool_tokens": 500})) for mode in ("direct", "code"))
    assert many.returncode == 1 and "mode: search" in many.stdout and "over limits.tool_tokens" in many.stdout
    assert few.returncode == 0 and "shown 2 tools" in few.stdout


def test_a_script_goes_on_under_a_changed_policy_and_lists_many_changes(policy, start, tmp_path):
    session = start("serve", "--policy", policy("code"), elicitation={})
    assert "ValueError" in session.call("execute_code", code="10**5000").text
    code = "await write_file(path='begun', content='')\n"
    code += "while 'go' not in await list_directory(path='.'): await asyncio.sleep(0.1)\n"
    call = session.begin_call(
        "execute_code", code=f"import asyncio\n{code}for n in range(50): await write_file(path=str(n), content='')\n1/0"
    )
    eventually((tmp_path / "p/begun").exists)
    policy("code", limits={"processes": 99})
    eventually(lambda: "is in force" in session.stderr)
    (tmp_path / "p/go").touch()
    notice = Result(session.wait(call)).notice
    assert "The last 20 of 51" in notice and '"49"' in notice and "read_result" in notice
