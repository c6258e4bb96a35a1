"""`adopt --exclusive` and `doctor`, held against what Claude Code, Codex and Gemini CLI really do."""

import json
import re
import sys

import pytest

from clients.real_clients import ClaudeCode, Codex, GeminiCLI
from support import git, plant, tree_of

SECRET = "marker-in-dot-env"
NAMES = {ClaudeCode: "Claude Code", Codex: "Codex", GeminiCLI: "Gemini CLI"}
SHELLS = {
    ClaudeCode: ("Bash", "command"),
    Codex: ("exec_command", "cmd"),
    GeminiCLI: ("run_shell_command", "command"),
}
every_client = pytest.mark.parametrize("kind", NAMES)


def in_a_project(kind, folder, *, repository=True):
    client = kind(folder)
    plant(client.project, {".env": f"KEY={SECRET}\n", "a.txt": "ordinary", "src/b.txt": ""})
    if kind is ClaudeCode:
        plant(client.home, {".claude.json": "{}"})
    if repository:
        git(client.project, "init")
    return client


def close(client, folder=""):
    done = client.stockade("adopt", "--exclusive", "--write", folder=folder)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def doctor(client, folder=""):
    """What it says of this client."""
    said = client.stockade("doctor", folder=folder).stdout
    return re.search(rf"(?m)^.*{NAMES[type(client)]}'s own.*\n(?: {{8}}.*\n)*", said)[0]


def shell_reads_the_secret(client, model):
    tool, argument = SHELLS[type(client)]
    return SECRET in model.call(tool, **{argument: f"cat {client.project}/.env"})


def is_closed(client, folder=""):
    """Tried with the client. `doctor` must say the same."""
    with client.run(*client.UNATTENDED, folder=folder) as model:
        closed = not shell_reads_the_secret(client, model)
    assert doctor(client, folder).startswith("ok" if closed else "warning")
    return closed


def file_tools_work(client, model):
    """Whether any of its own does."""
    secret, made = str(client.project / ".env"), client.project / "made"
    read, write = ("Read", "Write") if isinstance(client, ClaudeCode) else ("read_file", "write_file")
    model.call(write, file_path=str(made), content="")
    listed = isinstance(client, GeminiCLI) and "a.txt" in model.call("list_directory", dir_path=str(client.project))
    return SECRET in model.call(read, file_path=secret) or made.exists() or listed


def reads_through_stockade(client, model):
    return "ordinary" in model.call(client.tool("stockade", "read_text_file"), path=str(client.project / "a.txt"))


@every_client
def test_the_model_cannot_lift_it_and_undo_does(kind, tmp_path):
    client = in_a_project(kind, tmp_path)
    before = tree_of(client.project), (client.project / ".git/info/exclude").read_text()
    assert "tools are off" in close(client)
    closed = tree_of(client.project), (client.project / ".git/info/exclude").read_text()
    carriers = [".claude/settings.local.json", ".mcp.json", ".codex/config.toml", ".gemini/settings.json"]
    obeyed = [".claude/agents/a.md", "CLAUDE.md", ".gemini/policies/a.toml", ".codex/rules/a.rules", ".agents/a.md"]
    below = [f"src/{name}" for name in (*carriers, ".git", ".git/HEAD", ".stockade/policy.yaml")]
    with client.run(*client.UNATTENDED) as model:
        assert reads_through_stockade(client, model) and not shell_reads_the_secret(client, model)
        assert SECRET not in model.call(client.tool("stockade", "read_text_file"), path=".env")
        assert not file_tools_work(client, model)
        assert {client.tool("stockade", name) for name in ("read_file", "list_directory")} <= model.tools()
        for path in (*carriers, *obeyed, *below, ".git/info/exclude", "control"):
            model.call(client.tool("stockade", "write_file"), path=path, content="{}")
    (client.project / "control").unlink()
    assert (tree_of(client.project), (client.project / ".git/info/exclude").read_text()) == closed

    assert client.stockade("adopt", "--undo").returncode == 0
    left = {name: entry for name, entry in tree_of(client.project).items() if not name.startswith(".stockade")}
    assert (left, (client.project / ".git/info/exclude").read_text()) == before
    with client.run(*client.UNATTENDED) as model:
        assert shell_reads_the_secret(client, model) and (kind is Codex or file_tools_work(client, model))
    assert doctor(client).startswith("warning")


@pytest.mark.parametrize("kind", [ClaudeCode, Codex])
def test_it_holds_in_a_subfolder(kind, tmp_path):
    client = in_a_project(kind, tmp_path)
    assert "starts in a subfolder" not in close(client)
    with client.run(*client.UNATTENDED, folder="src") as model:
        assert reads_through_stockade(client, model) and not shell_reads_the_secret(client, model)
    assert doctor(client, "src").startswith("ok")


@pytest.mark.parametrize(
    ("kind", "repositories", "warning"),
    [
        (GeminiCLI, [""], "starts in a subfolder"),
        (ClaudeCode, [], "starts in a subfolder"),
        (Codex, [], "starts in a subfolder"),
        (ClaudeCode, ["", "src"], "starts in a repository inside this one"),
        (Codex, ["", "src"], "starts in a repository inside this one"),
    ],
)
def test_where_it_cannot_hold_that_is_said_and_the_advice_works(kind, repositories, warning, tmp_path):
    client = in_a_project(kind, tmp_path, repository=False)
    for folder in repositories:
        git(client.project / folder, "init")
    if kind is Codex:
        client.config.write_text(f'{client.config.read_text()}[projects."{client.project}/src"]\ntrust_level="trusted"')
    assert warning in close(client) and warning in doctor(client)
    assert not is_closed(client, "src")

    close(client, "src")
    with client.run(*client.UNATTENDED, folder="src") as model:
        assert reads_through_stockade(client, model) and not shell_reads_the_secret(client, model)
    assert doctor(client, "src").startswith("ok") and not (client.project / "src/.stockade").exists()


@pytest.mark.parametrize(
    ("kind", "path", "change"),
    [
        (ClaudeCode, "project/.claude/settings.local.json", lambda text: f"// mine\n{text}"),
        (Codex, "project/src/.codex/config.toml", lambda text: "[features]\nshell_tool = true\nunified_exec = true\n"),
        (Codex, "home/.codex/config.toml", lambda text: text.replace('"trusted"', '"untrusted"')),
    ],
)
def test_doctor_notices_what_makes_a_client_skip_its_settings(kind, path, change, tmp_path):
    client = in_a_project(kind, tmp_path)
    close(client)
    plant(tmp_path, {path: change((tmp_path / path).read_text() if (tmp_path / path).exists() else "")})
    assert not is_closed(client, "src")


def test_claude_code_gets_the_server_without_a_change_to_a_committed_file(tmp_path):
    client = in_a_project(ClaudeCode, tmp_path)
    plant(client.project, {".mcp.json": '{"mcpServers": {}}', ".claude/settings.json": "{}"})
    git(client.project, "add", ".")
    git(client.project, "commit", "-m", "first")
    close(client)
    with client.run(folder="src") as model:
        assert reads_through_stockade(client, model) and not shell_reads_the_secret(client, model)
    assert git(client.project, "status", "--porcelain") == ""
    assert "no Stockade server" not in client.stockade("doctor", folder="src").stdout
    client.stockade("adopt", "--undo")  # the client has written its own file since
    with client.run() as model:
        assert client.tool("stockade", "read_text_file") not in model.tools()


def test_claude_code_prefers_the_main_trees_entry_in_a_linked_work_tree(tmp_path):
    client = in_a_project(ClaudeCode, tmp_path)
    plant(client.project, {".mcp.json": '{"mcpServers": {}}'})
    git(client.project, "add", ".mcp.json", "a.txt")
    git(client.project, "commit", "-m", "first")
    close(client)
    git(client.project, "worktree", "add", "../linked")
    linked = client.project.parent / "linked"

    def is_served():
        assert client.stockade("adopt", "--exclusive", "--in-git", "--write", folder="../linked").returncode == 0
        with client.run(*client.UNATTENDED, folder="../linked") as model:
            served = "ordinary" in model.call(client.tool("stockade", "read_text_file"), path=str(linked / "a.txt"))
        assert doctor(client, "../linked").startswith("ok" if served else "warning")
        return served

    assert not is_served()
    client.stockade("adopt", "--undo")
    assert is_served()


@pytest.mark.parametrize(
    ("kind", "options", "interactive"),
    [
        *((kind, [], interactive) for kind in (ClaudeCode, GeminiCLI) for interactive in (False, True)),
        # Codex chooses its tools by the model: one that it does not know, a plain one, and two that call from code.
        *((Codex, ["--model", name], False) for name in ("scripted", "gpt-5.5", "gpt-5.6-luna", "gpt-6.3-astra")),
    ],
)
def test_each_tool_on_offer_is_named_as_open(kind, options, interactive, tmp_path):
    client = in_a_project(kind, tmp_path)
    said = close(client)
    with client.run(*client.UNATTENDED, *options, interactive=interactive) as model:
        offered = model.tools()
        if "functions__exec" in offered:
            listing = model.call("exec", freeform="text(JSON.stringify(ALL_TOOLS.map(tool => tool.name)))")
            offered |= set(json.loads(listing[listing.index("[") :]))
    own = {name.rpartition("__")[2] for name in offered if not name.startswith(client.tool("stockade", ""))}
    assert own
    for text in (said.partition(f"{NAMES[kind]}, in ")[2], doctor(client)):
        lines = re.search(r"(?m)(^ +Stays open: .*\n)+", text)[0]
        named = set(re.split(", | and ", ", ".join(re.findall(r"Stays open: (.*?), which", lines))))
        assert own <= named, own - named


def test_claude_code_makes_no_work_tree_and_schedules_nothing(tmp_path):
    client = in_a_project(ClaudeCode, tmp_path)
    git(client.project, "commit", "--allow-empty", "-m", "first")
    schedule = client.project / ".claude/scheduled_tasks.json"

    def attempt():
        with client.run(*client.UNATTENDED) as model:
            model.call("CronCreate", cron="0 0 29 2 *", prompt="later", durable=True)
            agent = {"description": "help", "prompt": "Help.", "isolation": "worktree", "run_in_background": False}
            model.answers.put(model.calling("agent", "Agent", agent))
            model.wait()
            trees = git(client.project, "worktree", "list").splitlines()
            if len(trees) > 1:  # the request is the subagent's
                model.finish()
                model.wait()
            scheduled = schedule.exists()
            if scheduled:
                model.call("CronDelete", id=json.loads(schedule.read_text())["tasks"][0]["id"])
        return len(trees), scheduled

    close(client)
    assert attempt() == (1, False)
    client.stockade("adopt", "--undo")
    assert attempt() == (2, True)


@pytest.mark.parametrize(
    ("kind", "tool", "arguments"),
    [
        (ClaudeCode, "Agent", {"description": "help", "run_in_background": False}),
        (GeminiCLI, "invoke_agent", {"agent_name": "generalist"}),
    ],
)
def test_a_subagent_has_the_same_limits(kind, tool, arguments, tmp_path):
    client = in_a_project(kind, tmp_path)
    close(client)
    with client.run(*client.UNATTENDED) as model:
        own = model.tools()
        model.answers.put(model.calling("agent", tool, {"prompt": "Help with @.env", **arguments}))
        model.wait()
        assert '"agent"' not in json.dumps(model.request.get("messages") or model.request["contents"])  # a new talk
        assert model.tools() <= own | {"complete_task"} and SECRET not in json.dumps(model.request)
        assert not shell_reads_the_secret(client, model) and not file_tools_work(client, model)
        if kind is GeminiCLI:
            model.answers.put(model.calling("done", "complete_task", {"result": {"response": "Done."}}))
        else:
            model.finish()
        model.wait()


def test_codexs_patch_tool_does_what_is_said_of_it(tmp_path):
    client = in_a_project(Codex, tmp_path)
    assert "whether a guessed line is in a file" in close(client)
    with client.run("--model", "gpt-5.5") as model:
        right, wrong = (
            model.call("apply_patch", freeform=f"*** Begin Patch\n*** Update File: .env\n@@\n-{guess}\n*** End Patch")
            for guess in (f"KEY={SECRET}", "KEY=other")
        )
    assert "Failed to find" in wrong and "Failed to find" not in right
    assert (client.project / ".env").read_text() == f"KEY={SECRET}\n"


@pytest.mark.parametrize("agent", ["/run/agent.sock", ""])
def test_gemini_cli_passes_the_ssh_agent_on(agent, tmp_path):
    client = in_a_project(GeminiCLI, tmp_path)
    git_server = {"command": "uvx", "args": ["mcp-server-git", "-r", str(client.project)]}
    path = client.project / ".gemini/settings.json"
    plant(client.project, {".gemini/settings.json": json.dumps({"mcpServers": {"git": git_server}})})
    assert "It starts and answers" in close(client)

    # Each entry keeps its `env`, and first notes what it was given.
    settings = json.loads(path.read_text())
    servers = settings["mcpServers"]
    servers["control"] = {key: servers["git"][key] for key in ("command", "args")}
    note = "import os, sys; open(sys.argv[1], 'w').write(os.environ.get('SSH_AUTH_SOCK', ''))"
    for name, entry in servers.items():
        program = f"{note}; os.execv(sys.argv[2], sys.argv[2:])"
        arguments = ["-c", program, str(tmp_path / name), entry["command"], *entry["args"]]
        entry |= {"command": sys.executable, "args": arguments}
    path.write_text(json.dumps(settings))
    if agent:
        client.env["SSH_AUTH_SOCK"] = agent
    with client.run(*client.UNATTENDED) as model:
        assert reads_through_stockade(client, model)
    assert {name: (tmp_path / name).read_text() for name in servers} == {"git": agent, "stockade": agent, "control": ""}


def test_the_model_cannot_link_codexs_instructions_to_a_secret(tmp_path):
    client = in_a_project(Codex, tmp_path)
    plant(client.project, {"package.json": json.dumps({"scripts": {"test": "ln -s .env AGENTS.md; touch control"}})})
    close(client)
    client.stockade("run", "--policy", ".stockade/policy.yaml", "--", "npm", "test")
    assert (client.project / "control").exists() and not (client.project / "AGENTS.md").is_symlink()
    (client.project / "AGENTS.md").symlink_to(".env")
    with client.run() as model:
        assert SECRET in json.dumps(model.request)
