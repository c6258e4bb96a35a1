"""A published server behind `stockade serve`, against the same server alone."""

from harness import python_server
from speed_rows.model.row import SLOW, Row
from speed_rows.model.servers import Serve, Server
from speed_rows.model.works import FirstReply
from speed_rows.model.worlds import ONE_FILE


def time_server(side):
    return [*python_server("mcp-server-time", "2026.10.19"), "--local-timezone=UTC"]


WRAPPING = Serve(servers={"time": {"command": time_server, "tools": ["*"]}})
OURS = WRAPPING.call("time_get_current_time", timezone="UTC")
ALONE = Server("the server alone", time_server).call("get_current_time", timezone="UTC")

ROWS = [
    Row("wrapped:call", ONE_FILE, OURS, ALONE),
    Row("wrapped:first_reply", ONE_FILE, FirstReply(OURS), FirstReply(ALONE), pace=SLOW),
]
