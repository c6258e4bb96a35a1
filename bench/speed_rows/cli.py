"""The command line. A server's command is timed to its first reply; `serve` has a file of its own."""

import json
from datetime import datetime

from speed_rows.command import SUCCESS, add_data
from speed_rows.model.row import SLOW, Row, only_stockade, repeated
from speed_rows.model.servers import REFERENCE_FILESYSTEM, REFERENCE_GIT, REFERENCE_POSTGRES, Serve, subcommand
from speed_rows.model.works import IMPORT_CLICK, IMPORT_SDK, FirstReply, Subcommand
from speed_rows.model.worlds import REPOSITORY
from speed_rows.postgres import HIDDEN_COLUMN, serving
from speed_rows.wrapped import WRAPPING

NOT_TIMED = {
    "stockade attack": "It is a test suite: its time is that of its cases, which wait for timeouts on purpose.",
    "stockade demo": "It is a show for a person, made of calls that have rows of their own.",
}

PROJECT = Serve(files={"write": ["$tree"]}, filesystem={}, git={}, command={"programs": {"true": {"write": "staged"}}})
POLICY = ("--policy", PROJECT.policy)
ROLE = ("$admin_url", "--policy", serving(**HIDDEN_COLUMN).policy)
CHANGE = PROJECT.call("write_file", path="notes.txt", content="note $number\n")
FIVE_CHANGES = [
    CHANGE,
    PROJECT.call("write_file", path="notes.txt", content="more\n", append=True),
    PROJECT.call("move_file", source="notes.txt", destination="moved.txt"),
    PROJECT.call("copy_file", source="moved.txt", destination="notes.txt"),
    PROJECT.call("delete_file", path="moved.txt"),
]
FORGET = Subcommand("forget", "--yes", *POLICY)
A_HISTORY = [FORGET, repeated(6, *FIVE_CHANGES)]
A_LOG = [repeated(200, PROJECT.call("read_text_file", path="this.py"))]


def row(name, ours, setup=(), prepare=(), **options):
    steps = {"setup": [only_stockade(*setup)], "prepare": [only_stockade(*prepare)]}
    return Row(f"cli:{name}", REPOSITORY, ours, IMPORT_CLICK, **({"pace": SLOW} | steps | options))


def first_reply(name, arguments, reference, tool, **call):
    ours, peer = subcommand(name, *arguments).call(tool, **call), reference.call(tool, **call)
    return Row(f"cli:{name}", REPOSITORY, FirstReply(ours), FirstReply(peer), pace=SLOW)


def write_client_configuration(side):
    entry = {"command": "npx", "args": ["-y", "@modelcontextprotocol/server-filesystem", str(side.tree)]}
    (side.root / "client.json").write_text(json.dumps({"mcpServers": {"files": entry}}))


def note_the_time(side):
    side.remembered["since"] = datetime.now().isoformat()


def remove_pins(side):
    WRAPPING.policy(side).with_suffix(".pins.json").unlink()


ROWS = [
    row("help", Subcommand("--help", folder="$root"), target=2),
    row("version", Subcommand("--version", folder="$root")),
    row("token", Subcommand("token", "alice", folder="$root")),
    row("policy_schema", Subcommand("policy schema", folder="$root")),
    row("policy_init", Subcommand("policy init", "$root/init$number.yaml")),
    row("policy_check", Subcommand("policy check", PROJECT.policy)),
    row("policy_explain", Subcommand("policy explain", PROJECT.policy, "read_text_file", '{"path": "os.py"}')),
    row("policy_pin", Subcommand("policy pin", WRAPPING.policy, "--yes"), prepare=[remove_pins]),
    row("adopt", Subcommand("adopt", "$root/client.json"), prepare=[write_client_configuration]),
    row("adopt:write", Subcommand("adopt", "$root/client.json", "--write"), prepare=[write_client_configuration]),
    row("role", Subcommand("role", *ROLE)),
    row("role:apply", Subcommand("role", *ROLE, "--apply")),
    row("role:check", Subcommand("role", *ROLE, "--check"), [Subcommand("role", *ROLE, "--apply")]),
    first_reply("filesystem", ["$tree"], REFERENCE_FILESYSTEM, "read_text_file", path="$tree/this.py"),
    first_reply("git", ["-r", "$tree"], REFERENCE_GIT, "git_status", repo_path="$tree"),
    first_reply("postgres", ["$url"], REFERENCE_POSTGRES, "query", sql="SELECT 1"),
    Row(
        "cli:command",
        REPOSITORY,
        FirstReply(subcommand("command", *POLICY).call("run_command", command=["true"]).expecting(SUCCESS)),
        IMPORT_SDK,
        pace=SLOW,
    ),
    row("approve", Subcommand("approve", *POLICY, needs_terminal=True).expecting("No call waits")),
    row("audit", Subcommand("audit", *POLICY).expecting("read_text_file"), A_LOG),
    row("audit:summary", Subcommand("audit", "--summary", *POLICY).expecting("read_text_file"), A_LOG),
    row("audit:verify", Subcommand("audit", "--verify", *POLICY), A_LOG),
    row("changes:diff", Subcommand("changes", "--diff", *POLICY).expecting("notes.txt"), A_HISTORY),
    row("forget", Subcommand("forget", "--yes", *POLICY).expecting("Done"), prepare=[repeated(6, *FIVE_CHANGES)]),
    row(
        "undo:many_changes",
        Subcommand("undo", "--yes", "--since", "$since", *POLICY),
        prepare=[note_the_time, repeated(30, *FIVE_CHANGES)],
    ),
    row(
        "undo:deleted_data",
        Subcommand("undo", "--yes", *POLICY).expecting("data"),
        [add_data],
        [PROJECT.call("delete_file", path="data", recursive=True)],
    ),
    row("changes", Subcommand("changes", *POLICY).expecting("notes.txt"), A_HISTORY, target_against_before=0.5),
    row("undo", Subcommand("undo", "--yes", *POLICY).expecting("notes.txt"), [], [CHANGE], target_against_before=0.5),
    row("run", Subcommand("run", *POLICY, "--", "true"), target_against_before=0.5),
    row("doctor", Subcommand("doctor"), target_against_before=0.5),
]
