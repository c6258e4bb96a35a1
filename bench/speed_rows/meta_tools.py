"""The tools of the search mode and the code mode, and stored results."""

from speed_rows.model.row import Row, only_stockade
from speed_rows.model.servers import REFERENCE_FILESYSTEM, Serve
from speed_rows.model.worlds import ONE_FILE

KEYS = {"files": {"write": ["$tree"]}, "filesystem": {}, "git": {}}
SEARCH_MODE = Serve(tools={"mode": "search"}, **KEYS)
CODE_MODE = Serve(tools={"mode": "code"}, **KEYS)
STORING = Serve(files={"write": ["$tree"]}, command={"programs": {"seq": {"arguments": "any"}}})

SMALL = {"path": "$tree/small.txt"}
READ = REFERENCE_FILESYSTEM.call("read_text_file", **SMALL)
LONG_OUTPUT = STORING.call("run_command", command=["seq", "100000"]).expecting(r"handle\W+(?P<handle>[\w-]+)")

ROWS = [
    Row(
        "search_tools",
        ONE_FILE,
        SEARCH_MODE.call("search_tools", query="read a file").expecting("read_text_file"),
        REFERENCE_FILESYSTEM.request("tools/list"),
    ),
    Row("call_tool", ONE_FILE, SEARCH_MODE.call("call_tool", name="read_text_file", arguments=SMALL), READ),
    Row(
        "execute_code",
        ONE_FILE,
        CODE_MODE.call("execute_code", code="await read_text_file(path='small.txt')").expecting("0123456789"),
        READ,
    ),
    Row(
        "read_result",
        ONE_FILE,
        STORING.call("read_result", handle="$handle", offset=585_000).expecting("99999"),  # the last 4 kB
        READ,
        setup=[only_stockade(LONG_OUTPUT)],
    ),
]
