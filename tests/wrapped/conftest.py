import json
import sys
from pathlib import Path

import pytest

from stockade.attacks import stand_in
from support import plant, stockade, write_policy


@pytest.fixture
def wrap(tmp_path):
    """A pinned policy around a copy of the stand-in."""
    script = plant(tmp_path, {"code/server.py": open(stand_in.__file__).read(), "out/a": ""}) / "code/server.py"  # noqa: SIM115

    def wrap(pin=True, keys=None, **entry):
        entry = {"command": [sys.executable, script], "read": ["code"], "tools": ["act"], **entry}
        policy = write_policy(tmp_path, servers={"other": entry}, **(keys or {}))
        assert not pin or stockade("policy", "pin", policy, "--yes").returncode == 0
        return policy

    wrap.script = script
    return wrap


@pytest.fixture
def scripted(tmp_path):
    """A pinned policy around a server that gives the answers in `script`. See `scripted_server.py`."""
    plant(tmp_path, {"code/scripted.py": Path(__file__).with_name("scripted_server.py").read_text(), "out/a": ""})

    def scripted(script, pin=True, keys=None, **entry):
        plant(tmp_path, {"code/script.json": json.dumps(script)})
        command = [sys.executable, tmp_path / "code/scripted.py", tmp_path / "code/script.json"]
        entry = {"command": command, "read": ["code"], "tools": ["*"], "prefix": "", **entry}
        policy = write_policy(tmp_path, servers={"other": entry}, **(keys or {}))
        if pin:
            done = stockade("policy", "pin", policy, "--yes")
            assert done.returncode == 0, done.stdout + done.stderr
            scripted.said = done.stdout
        return policy

    return scripted
