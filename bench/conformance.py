"""The official conformance suite's server scenarios. Needs Node.js 22, and nginx, which adds the token."""

import subprocess
import sys
import tempfile
from pathlib import Path

from harness import node_package, ours
from stockade.attacks.cluster import free_port
from stockade.attacks.web import WebServer, entry_for

PROXY = """daemon off; pid pid; events {} http { access_log off; server { listen 127.0.0.1:%d; location / {
proxy_pass http://127.0.0.1:%d; proxy_http_version 1.1; proxy_buffering off;
proxy_set_header Host $http_host; proxy_set_header Authorization "Bearer token"; } } }"""

with tempfile.TemporaryDirectory() as scratch:
    folder, port = Path(scratch), free_port()
    command = ours(
        "serve", folder, files={"write": ["${user}"]}, filesystem={}, http={"users": {"a": entry_for("token")}}
    )
    with WebServer([*command, "--http", ":0"]) as server:
        (folder / "nginx.conf").write_text(PROXY % (port, server.port))
        with subprocess.Popen(["nginx", "-p", folder, "-c", "nginx.conf", "-e", "errors"]) as nginx:
            suite = ["node", node_package("conformance", "0.2.0-alpha.12") / "dist/index.js", "server"]
            subprocess.run(
                [*suite, "--url", f"http://localhost:{port}/mcp", *(sys.argv[1:] or ["--suite", "all"])], cwd=folder
            )
            nginx.terminate()
