"""Memory limits under a real systemd, for each way in which a server is started. Run it in a user's session."""

import json
import sys
from pathlib import Path

from stockade.attacks.session import Session

SERVER = [sys.executable, "-I", "-m", "stockade", "command", "--policy", str(Path("limits.yaml").resolve())]
UNIT = ["systemd-run", "--user", "--quiet"]
CLIENT = ["sh", "-c", '"$@"; true', "sh"]  # it stays in the server's group
CHILDREN = """
import os, time
for _ in range(6):
    if not os.fork():
        held = b"x" * (50 << 20)
        time.sleep(2)
        os._exit(0)
print("survived:", sum(os.wait()[1] == 0 for _ in range(6)))
"""
STARTS = {
    "a client in a terminal": ([*UNIT, "--scope", *CLIENT], True),
    "a delegated service": ([*UNIT, "--pipe", "-p", "Delegate=yes"], True),
    "a plain service": ([*UNIT, "--pipe"], False),
}

Path("project").mkdir()
program = {"options": {"-c": "text"}, "memory": "100MB"}
policy = {"version": 1, "files": {"write": ["project"]}, "command": {"programs": {"python3": program}}}
Path("limits.yaml").write_text(json.dumps(policy))
for name, (prefix, is_limited_as_a_whole) in STARTS.items():
    with Session([*prefix, *SERVER]) as session:
        session.initialize()
        large = session.call("run_command", command=["python3", "-c", CHILDREN])
        assert ("together they ran out of memory" in large.notice) == is_limited_as_a_whole, (name, large.blocks)
        assert ("survived: 6" in large.text) != is_limited_as_a_whole, (name, large.blocks)
        assert "alive" in session.call("run_command", command=["python3", "-c", "print('alive')"]).text
        session.process.stdin.close()
    print(f"{name}: {'limited as a whole' if is_limited_as_a_whole else 'each process is limited'}")
