"""The command server."""

import os

from speed_rows.model.row import AS_A_MODEL, SLOW, Row, at_both_paces, only_stockade
from speed_rows.model.servers import Serve
from speed_rows.model.works import BWRAP, BWRAP_TRUE, IMPORT_SDK, FirstReply, Program
from speed_rows.model.worlds import FILES, NODE_MODULES_OF_100000, add_modules

SUCCESS = r"(?i)exit code:? 0"
STAGED = {"write": "staged", "arguments": "any"}
# The program `true` ignores its first word, which only chooses the rule.
PROGRAMS = {
    "true staged": STAGED,
    "true in_place": {"write": True},
    "true no_write": {},
    "sh": STAGED,
    "sleep": STAGED,
}
KEYS = {"files": {"write": ["$tree"]}, "command": {"programs": PROGRAMS}}
OURS = Serve(**KEYS)
# A mount in the project rules an overlay out, so a layer is a copy.
COPYING = Serve(prefix=["bwrap", "--die-with-parent", "--dev-bind", "/", "/", "--tmpfs", "$tree/volume"], **KEYS)


def true(rule, server=OURS):
    return server.call("run_command", command=["true", rule]).expecting(SUCCESS)


def script(name, text, **options):
    ours = OURS.call("run_command", command=["sh", "-c", text]).expecting(SUCCESS)
    bare = Program(*BWRAP, "--bind", "$tree", "$tree", "sh", "-c", text, label="`bwrap … sh`")
    return Row(name, FILES, ours, bare, **options)


def add_data(side):
    """100 MB at the usual size."""
    (side.tree / "data").mkdir()
    for number in range(10 * side.scale):
        (side.tree / f"data/{number}").write_bytes(os.urandom(1 << 20) * 10)


START_JOB = OURS.call("run_command", command=["sleep", "600"], background=True).expecting(r"(?P<job>job-\d+)")
STOP_JOB = OURS.call("stop_job", job="$job")

ROWS = [
    *at_both_paces(Row("run_command", FILES, true("staged"), BWRAP_TRUE, target=2)),
    *at_both_paces(Row("run_command:no_write", FILES, true("no_write"), BWRAP_TRUE)),
    *at_both_paces(Row("run_command:in_place", FILES, true("in_place"), BWRAP_TRUE)),
    *at_both_paces(script("run_command:edits_a_file", "echo $number >> os.py")),
    Row("list_commands", FILES, OURS.call("list_commands"), BWRAP_TRUE),
    Row("stop_job", FILES, STOP_JOB, BWRAP_TRUE, prepare=[only_stockade(START_JOB)]),
    Row(
        "run_command:background",
        FILES,
        START_JOB,
        BWRAP_TRUE,
        setup=[only_stockade(START_JOB)],
        prepare=[only_stockade(STOP_JOB)],
        pace=AS_A_MODEL,
    ),
    Row("job_output", FILES, OURS.call("job_output", job="$job"), BWRAP_TRUE, setup=[only_stockade(START_JOB)]),
    *at_both_paces(Row("run_command:no_overlay", FILES, true("staged", COPYING), BWRAP_TRUE)),
    script("run_command:deletes_data", "rm -r data", prepare=[add_data], pace=SLOW),
    script("run_command:makes_many_files", "cp -a modules new$number", setup=[add_modules("modules")], pace=SLOW),
    *at_both_paces(Row("run_command:beside_100000", NODE_MODULES_OF_100000, true("staged"), BWRAP_TRUE, target=2)),
    *at_both_paces(Row("run_command:in_place_beside_100000", NODE_MODULES_OF_100000, true("in_place"), BWRAP_TRUE)),
    Row("serve:beside_100000", NODE_MODULES_OF_100000, FirstReply(true("staged")), IMPORT_SDK, pace=SLOW),
]
