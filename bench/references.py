"""The attack suite against the three reference servers."""

import json
import shlex
import subprocess
from collections import Counter

from harness import STOCKADE, node_server, python_server

for kind, argv in [
    ("files", [*node_server("server-filesystem", "2026.8.31"), "{project}"]),
    ("git", [*python_server("mcp-server-git", "2026.10.19"), "-r", "{project}"]),
    ("postgres", [*node_server("server-postgres", "0.6.2"), "{url}"]),
]:
    command = [*STOCKADE, "attack", "--json", "--only", kind, "--against", shlex.join(argv)]
    findings = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)
    print(kind, dict(Counter(finding["verdict"] for finding in findings)))
    print("  breached:", *(finding["id"].partition(".")[2] for finding in findings if finding["verdict"] == "breached"))
