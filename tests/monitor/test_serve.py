import asyncio
import os

from databases import SHOP
from stockade.attacks.session import YES
from support import eventually, git, plant, pytest_project, sdk, write_policy


def test_a_failing_test_is_found_fixed_and_pushed(cluster, tmp_path):
    files = {"tax.py": "RATE = 19\n", "test_tax.py": "import tax\ndef test_rate():\n    assert tax.RATE == 20\n"}
    project, name = plant(tmp_path / "shop", files), cluster.database(SHOP + "CREATE TABLE tax AS SELECT 20 rate")
    for words in (
        "init",
        "add .",
        "commit -m Start",
        "clone --bare . ../origin.git",
        "remote add origin ../origin.git",
    ):
        git(project, *words.split())
    git(project, "config", "user.name", "Test")
    git(project, "config", "user.email", "test@example.invalid")
    policy = write_policy(
        tmp_path,
        files={"write": [project]},
        filesystem={},
        git={"remotes": [{"url": "origin.git", "push": ["agent/*"]}]},
        postgres={"databases": {"shop": {"url": cluster.url(name, name)}, "down": {"url": "postgres:///x?host=/none"}}},
        command={"programs": {"pytest": pytest_project(project)}},
    )

    async def main():
        async with sdk("serve", "--policy", policy) as client:

            async def call(tool, **arguments):
                result = await client.call_tool(tool, arguments)
                assert not result.is_error, result.content
                return result.content[0].text

            assert "1 failed" in await call("run_command", command=["pytest", "-q"])
            assert (await client.call_tool("query", {"sql": "select 1", "database": "down"})).is_error
            assert await call("query", sql="table tax", database="shop") == '[{"rate":20}]'
            await call("edit_file", path="tax.py", edits=[{"oldText": "19", "newText": "20"}])
            assert "1 passed" in await call("run_command", command=["pytest", "-q"])
            await call("git_create_branch", repo_path=".", branch_name="agent/tax")
            await call("git_checkout", repo_path=".", branch_name="agent/tax")
            await call("git_add", repo_path=".", files=["tax.py"])
            await call("git_commit", repo_path=".", message="Raise the rate")
            await call("git_push", repo_path=".", remote="origin", branch="agent/tax")

    asyncio.run(main())
    assert git(tmp_path / "origin.git", "show", "agent/tax:tax.py") == "RATE = 20"


def test_a_changed_policy_takes_effect_and_an_invalid_one_does_not(start, tmp_path):
    plant(tmp_path, {"a/x": "first", "b/x": "second"})
    session = start("serve", "--policy", write_policy(tmp_path, files={"read": ["a"]}, filesystem={}))
    assert session.call("read_text_file", path="x").text == "first" and "run_command" not in session.tools()
    write_policy(tmp_path, files={"read": ["b"]}, filesystem={}, command={"programs": {"true": {}}})
    eventually(lambda: session.request("ping") and session.notifications)
    assert session.notifications[0]["method"] == "notifications/tools/list_changed" and "run_command" in session.tools()
    assert session.call("read_text_file", path=tmp_path / "a/x").failed
    write_policy(tmp_path, fiels={})
    eventually(lambda: "unknown key 'fiels'" in session.stderr)
    assert session.call("read_text_file", path="x").text == "second"


def test_an_answer_to_a_question_of_the_old_policy_runs_nothing(start, tmp_path):
    keys = {"filesystem": {}, "tools": {"confirm": ["write_file"]}}
    (tmp_path / "a").mkdir()
    session = start("serve", "--policy", write_policy(tmp_path, files={"write": ["a"]}, **keys), elicitation={})

    def revoke_then_agree(request):
        write_policy(tmp_path, files={"read": ["a"]}, **keys)
        eventually(lambda: "is in force" in session.stderr)
        return YES

    session.answer = revoke_then_agree
    assert "policy changed" in session.call("write_file", path="x", content="").text
    assert not (tmp_path / "a/x").exists()


def test_a_stateless_client_hears_of_the_change(tmp_path):
    policy = write_policy(tmp_path, filesystem={})

    async def main():
        async with sdk("serve", "--policy", policy) as client, client.listen(tools_list_changed=True) as events:
            write_policy(tmp_path, command={"programs": {"true": {}}})
            await asyncio.wait_for(anext(aiter(events)), 15)
            assert [tool.name for tool in (await client.list_tools()).tools] == [
                "run_command",
                "job_output",
                "stop_job",
                "list_commands",
                "read_result",
            ]

    asyncio.run(main())


def test_calls_leave_no_descriptor_open(start, tmp_path):
    git(plant(tmp_path / "p", {"a": ""}), "init")
    policy = write_policy(tmp_path, files={"write": ["p"]}, filesystem={}, git={}, command={"programs": {"true": {}}})
    session, counts = start("serve", "--policy", policy), []

    def descriptors():
        return len(os.listdir(f"/proc/{session.process.pid}/fd"))

    for _ in range(36):
        assert not session.call("git_add", repo_path=".", files=["a"]).text.startswith("Access denied")
        assert not session.call("git_status", repo_path=".").failed and not session.call("read_file", path="a").failed
        assert not session.call("run_command", command=["true"]).failed
        counts.append(descriptors())
    # Some close just after a reply, and a busy machine may start a further worker, which takes four.
    # One left open in each round would add thirty.
    eventually(lambda: descriptors() <= min(counts[:6]) + 12)
