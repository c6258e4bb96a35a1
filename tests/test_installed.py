"""The product as a user gets it: built, installed outside the checkout, and used on a real repository."""

import asyncio
import subprocess
import sys

from mcp import Client, StdioServerParameters

from repos import Repo
from stockade.attacks.session import Session
from support import CHECKOUT, eventually, git, plant, uv, write_policy


def install(tmp_path):
    uv("build", "--wheel", "--out-dir", tmp_path, CHECKOUT)
    uv("venv", "--clear", "--python", sys.executable, tmp_path / "venv")
    uv("pip", "install", "--python", tmp_path / "venv", "-c", CHECKOUT / "requirements.txt", *tmp_path.glob("*.whl"))
    return tmp_path / "venv/bin/stockade"


def test_a_wheel_serves_a_real_repository(tmp_path):
    command = install(tmp_path)
    assert subprocess.run([command, "doctor"], capture_output=True).returncode == 0
    repo = plant(tmp_path / "repo", {"src/app.py": "TAX = 19\n", ".env": "TAX_KEY=1", "../outside": ""})
    git(repo, "init")

    async def main():
        async with Client(StdioServerParameters(command=str(command), args=["filesystem", str(repo)])) as client:

            async def call(tool, **arguments):
                return (await client.call_tool(tool, arguments)).content[0].text

            assert await call("list_directory", path=".") == "[DIR] src"
            assert await call("search_text", path=".", pattern="TAX", glob="*") == f"{repo}/src/app.py:1:TAX = 19"
            await call("edit_file", path="src/app.py", edits=[{"oldText": "19", "newText": "20"}])
            await call("move_file", source="src/app.py", destination="app.py")
            assert await call("read_text_file", path="app.py") == "TAX = 20\n"
            for path in (".env", ".git/HEAD", "../outside"):
                assert (await call("read_text_file", path=path)).startswith("Access denied")

    asyncio.run(main())


def test_after_an_upgrade_a_running_server_says_to_restart(tmp_path):
    repo = Repo(tmp_path / "repo")
    policy = write_policy(tmp_path, files={"write": [repo.path]}, git={}, filesystem={})
    argv = [str(install(tmp_path)), "serve", "--policy", str(policy)]
    with Session(argv) as old:
        old.initialize()
        assert not old.call("git_create_branch", repo_path=".", branch_name="before").failed
        install(tmp_path)
        for tool, arguments in (
            ("git_create_branch", {"repo_path": ".", "branch_name": "after"}),
            ("write_file", {"path": "after", "content": ""}),
        ):
            assert "Restart the server" in old.call(tool, **arguments).text
        assert "Traceback" not in old.stderr
    assert not repo.git("branch", "--list", "after") and not (repo.path / "after").exists()
    with Session(argv) as new:
        new.initialize()
        assert not new.call("git_create_branch", repo_path=".", branch_name="after").failed


def test_after_an_upgrade_a_changed_policy_loads_no_new_code_and_the_old_policy_does_not_stay(tmp_path):
    repo = Repo(tmp_path / "repo")
    plant(repo.path, {"notes": "private"})
    files = {"write": [repo.path]}
    policy = write_policy(tmp_path, files=files, filesystem={})
    with Session([str(install(tmp_path)), "serve", "--policy", str(policy)]) as old:
        old.initialize()
        write_policy(tmp_path, files=files, filesystem={}, git={})
        eventually(lambda: "git_status" in old.tools())
        assert old.call("read_text_file", path="notes").text == "private"
        install(tmp_path)
        write_policy(tmp_path, files=files | {"hide": ["notes"]}, filesystem={}, command={"programs": {"true": {}}})
        eventually(lambda: "does not load after the upgrade" in old.stderr)
        assert "run_command" not in old.tools()
        assert "Restart the server" in old.call("read_text_file", path="notes").text
