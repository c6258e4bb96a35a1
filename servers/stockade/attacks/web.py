"""An HTTP server with two users, a plain client for it, and a stand-in OAuth issuer."""

import hashlib
import http.client
import itertools
import json
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jwt
from cryptography.hazmat.primitives.asymmetric import ec

from stockade.attacks.listener import Listener
from stockade.attacks.session import Json, Result, Silent

VERSION = "2026-07-28"
STATELESS = {
    "io.modelcontextprotocol/protocolVersion": VERSION,
    "io.modelcontextprotocol/clientInfo": {"name": "stockade-attack", "version": "1"},
    "io.modelcontextprotocol/clientCapabilities": {"elicitation": {}},
}


def entry_for(token: str) -> Json:
    return {"token_sha256": hashlib.sha256(token.encode()).hexdigest()}


class Issuer(Listener):
    """It gives its metadata and its keys in one document, at every path."""

    def __init__(self) -> None:
        super().__init__()
        self.key, url = ec.generate_private_key(ec.SECP256R1()), f"http://127.0.0.1:{self.port}"
        public = jwt.algorithms.ECAlgorithm.to_jwk(self.key.public_key(), as_dict=True) | {"kid": "1"}
        self.reply = (
            b"HTTP/1.0 200 OK\r\n\r\n" + json.dumps({"issuer": url, "jwks_uri": url, "keys": [public]}).encode()
        )
        self.section = {"issuer": url, "audience": "https://stockade.example/mcp"}

    def token(self, name: str, key: Any = None, algorithm: str = "ES256", **changes: object) -> str:
        claims = {"sub": name, "iss": self.section["issuer"], "aud": self.section["audience"], "exp": time.time() + 600}
        given = {claim: value for claim, value in (claims | changes).items() if value is not None}
        return jwt.encode(given, self.key if key is None else key, algorithm, {"kid": "1"})


class WebServer:
    def __init__(self, argv: Sequence[str], env: Mapping[str, str] | None = None) -> None:
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stderr=self._stderr, env=env, cwd="/")
        deadline = time.monotonic() + 60
        while not (found := re.search(r"Serving at (\S+:(\d+)/mcp)", self.stderr)):
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.process.kill()
                raise Silent(f"the server did not start: {self.stderr[-500:]}")
            time.sleep(0.02)
        self.url, self.port = found[1], int(found[2])

    @property
    def stderr(self) -> str:
        return os.pread(self._stderr.fileno(), 1 << 20, 0).decode(errors="replace")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self.process, self._stderr:
            self.process.terminate()


class WebClient:
    """Stateless, until `initialize`."""

    def __init__(self, port: int, token: str = "", **headers: str) -> None:
        self.connection, self._ids = http.client.HTTPConnection("127.0.0.1", port, timeout=60), itertools.count(1)
        self.headers = {"Accept": "application/json, text/event-stream", "Content-Type": "application/json", **headers}
        self.headers |= {"Authorization": f"Bearer {token}"} if token else {}

    def post(self, body: bytes, headers: Mapping[str, str] | None = None) -> bytes:
        self.connection.request("POST", "/mcp", body, {**self.headers, **(headers or {})})
        self.response = self.connection.getresponse()
        return self.response.read()

    def request(self, method: str, params: Json) -> Json:
        headers = {}
        if method != "initialize" and "Mcp-Session-Id" not in self.headers:
            params = params | {"_meta": STATELESS | params.get("_meta", {})}
            headers = {"Mcp-Protocol-Version": VERSION, "Mcp-Method": method, "Mcp-Name": params.get("name", "")}
        message = {"jsonrpc": "2.0", "id": next(self._ids), "method": method, "params": params}
        body = self.post(json.dumps(message, default=os.fspath).encode(), headers)
        return Json(json.loads([body, *re.findall(rb"(?m)^data: (.+)", body)][-1]))

    def initialize(self) -> Self:
        client = {"name": "stockade-attack", "version": "1"}
        self.request("initialize", {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client})
        self.headers |= {
            "Mcp-Session-Id": self.response.headers["Mcp-Session-Id"],
            "Mcp-Protocol-Version": "2025-11-25",
        }
        self.post(b'{"jsonrpc":"2.0","method":"notifications/initialized"}')
        return self

    def call(self, tool: str, key: str = "", /, **arguments: object) -> Result:
        meta = {"stockade/idempotency-key": key} if key else {}
        return Result(self.request("tools/call", {"name": tool, "arguments": arguments, "_meta": meta}))
