import os
from contextlib import ExitStack

import pytest

from stockade.attacks.web import WebServer, entry_for
from support import STOCKADE, write_policy

SH = {"programs": {"sh": {"options": {"-c": "text"}, "write": True}}}


@pytest.fixture
def web(tmp_path):
    """Each user's token is their name."""
    with ExitStack() as stack:

        def policy(users=None, http=None, **keys):
            entries = {name: entry_for(name) | more for name, more in (users or {"alice": {}, "bob": {}}).items()}
            keys = {"files": {"write": ["users/${user}"]}, "filesystem": {}, "command": SH, **keys}
            return write_policy(tmp_path, http={"users": entries, **(http or {})}, **keys)

        def web(port=0, env=None, **keys):
            path = policy(**keys) if keys or not (tmp_path / "policy.yaml").exists() else tmp_path / "policy.yaml"
            argv = [*STOCKADE, "serve", "--http", f"127.0.0.1:{port}", "--policy", path]
            return stack.enter_context(WebServer(argv, os.environ | (env or {})))

        web.policy = policy
        yield web
