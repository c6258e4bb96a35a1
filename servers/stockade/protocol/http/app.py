"""The way of one HTTP request: Host, Origin, identity and size, and then that user's sessions."""

import asyncio
import logging
import re
import socket
import time
from urllib.parse import urlsplit

import mcp_types as types
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import Message, Receive, Scope, Send

from stockade.calls.text import size
from stockade.monitor.reload import ReloadingGate
from stockade.protocol import wire
from stockade.protocol.conversation import PREFIX
from stockade.protocol.http.gzip import Compressing
from stockade.protocol.http.identity import Identity
from stockade.protocol.http.users import User, Users
from stockade_policy.loading.reader import PolicyError
from stockade_policy.policy import Policy
from stockade_policy.scalars import BadValue

BODY_SECONDS = 60
MAX_OPEN = 256  # for each user
METADATA = "/.well-known/oauth-protected-resource"

_log = logging.getLogger(__name__)


class Refusal(Exception):
    def __init__(self, status: int, message: str, headers: dict[str, str] | None = None) -> None:
        error = {"code": types.INVALID_REQUEST, "message": message}
        self.response = JSONResponse({"jsonrpc": "2.0", "id": None, "error": error}, status, headers)


class App:
    def __init__(self, shared: ReloadingGate, host: str) -> None:
        self._shared, self._own_hosts = shared, {"localhost", "127.0.0.1", "::1", host, socket.gethostname().lower()}
        self._identity = Identity(self.policy.document.http)
        self.users = Users(lambda: self.policy)
        self.draining, self.unanswered = False, 0

    @property
    def policy(self) -> Policy:
        return self._shared.gate.policy

    async def follow_policy(self) -> None:
        self._identity = Identity(self.policy.document.http)
        await self.users.follow_policy()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            if not (response := self._without_identity(request)):
                return await self._serve(request, await self._user(request), send)
        except Refusal as refusal:
            response = refusal.response
        except wire.Rejected as rejected:
            response = JSONResponse({"jsonrpc": "2.0", **rejected.reply}, 400)
        except (ClientDisconnect, TimeoutError):
            response = Response(status_code=408)
        await response(scope, receive, send)

    def _without_identity(self, request: Request) -> Response | None:
        path, http = request.scope["path"], self.policy.document.http
        if path == "/healthz":
            return PlainTextResponse("stopping\n", 503) if self.draining else PlainTextResponse("ok\n")
        host, origin = (",".join(request.headers.getlist(name)).lower() for name in ("host", "origin"))
        name = re.sub(r":\d+$", "", host).strip("[]")
        if name not in self._own_hosts and not {host, name} & set(map(str.lower, http.hosts)):
            raise Refusal(421, "This Host is not allowed. The operator can list it under http.hosts.")
        listed = (text.lower().rstrip("/") for text in http.origins)
        if origin and origin not in (f"http://{host}", f"https://{host}", *listed):
            raise Refusal(403, "This Origin is not allowed. The operator can list it under http.origins.")
        if http.oauth and path in (METADATA, f"{METADATA}/mcp"):
            found = {"resource": self._resource(request), "authorization_servers": [http.oauth.issuer]}
            return JSONResponse(found | {"bearer_methods_supported": ["header"]})
        if path not in ("/mcp", "/mcp/"):
            raise Refusal(404, "MCP is served at /mcp.")
        return None

    def _resource(self, request: Request) -> str:
        oauth = self.policy.document.http.oauth
        named = oauth and oauth.audience.startswith(("https://", "http://"))
        return oauth.audience if oauth and named else f"{request.scope['scheme']}://{request.headers['host']}/mcp"

    async def _user(self, request: Request) -> User:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if not (name := scheme.lower() == "bearer" and await self._identity.user_of(token.strip())):
            challenge = 'Bearer realm="stockade"' + ', error="invalid_token"' * bool(token)
            if self.policy.document.http.oauth:
                place = urlsplit(self._resource(request))
                challenge += f', resource_metadata="{place.scheme}://{place.netloc}{METADATA}/mcp"'
            raise Refusal(401, "Send a valid token as `Authorization: Bearer TOKEN`.", {"www-authenticate": challenge})
        try:
            user = await self.users.get(name)
        except (PolicyError, BadValue, OSError) as error:
            _log.error("The policy does not load for %r: %s", name, error)
            raise Refusal(403, "The policy does not load for this user. The server's stderr says why.") from None
        if not user or user.open >= MAX_OPEN:
            raise Refusal(429, "Too many users or open requests. Try again later.", {"retry-after": "5"})
        return user

    async def _body(self, request: Request) -> bytes:
        body, most = bytearray(), self.policy.document.limits.request_bytes
        async with asyncio.timeout(BODY_SECONDS):
            async for piece in request.stream():
                body += piece
                if len(body) > most:
                    raise Refusal(413, f"The message is larger than {size(most)} (limits.request_bytes).")
        return bytes(body)

    async def _serve(self, request: Request, user: User, send: Send) -> None:
        awaited, posted = False, request.method == "POST"
        user.open += 1
        try:
            unread: list[Message] = [{"type": "http.request", "body": (body := await self._body(request))}]
            message = wire.parse(body) if posted else None
            asks = bool(message and message.method and isinstance(message.id, str | int))
            resumes = message and str((message.params or {}).get("requestState")).startswith(PREFIX)
            if (
                self.draining and not resumes and (asks or not posted)
            ):  # answers and cancellations still reach the running calls
                raise Refusal(503, "The server is stopping. Try again.", {"retry-after": "1"})
            awaited = bool(asks and message and message.method != "subscriptions/listen")
            self.unanswered += awaited

            async def receive() -> Message:
                return unread.pop() if unread else await request.receive()

            request.scope["headers"] = [pair for pair in request.scope["headers"] if pair[0] != b"authorization"]
            gzip = awaited and "gzip" in request.headers.get("accept-encoding", "")
            user.used = time.monotonic()
            await user.sessions.handle_request(request.scope, receive, Compressing(send) if gzip else send)
        finally:
            user.open, user.used, self.unanswered = user.open - 1, time.monotonic(), self.unanswered - awaited
