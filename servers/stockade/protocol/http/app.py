"""The path of one HTTP request: check Host, Origin, identity and size, and then pass it to that user's sessions."""

import asyncio
import logging
import re
import socket
import time
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from urllib.parse import urlsplit

import mcp_types as types
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import Message, Receive, Scope, Send

from stockade.calls.text import size
from stockade.monitor.reload import ReloadingGate
from stockade.protocol import wire
from stockade.protocol.conversation import MIDWAY_STATE_PREFIX
from stockade.protocol.http.batch import Batch
from stockade.protocol.http.gzip import Compressing
from stockade.protocol.http.identity import Identity, Person
from stockade.protocol.http.users import User, Users
from stockade_policy.loading.reader import PolicyError
from stockade_policy.policy import Policy
from stockade_policy.scalars import BadValue

BODY_SECONDS = 60
MAX_OPEN = 256  # requests in progress, for each user
MAX_QUEUED = 64  # requests of users whose sandboxes have yet to start
METADATA = "/.well-known/oauth-protected-resource"

_STOPPING = "The server is stopping. Try again."
_FULL = "The server has all the work that it can take. Nothing was done. Try again."
_log = logging.getLogger(__name__)


class Refusal(Exception):
    def __init__(self, status: int, message: str, headers: dict[str, str] | None = None) -> None:
        error = {"code": types.INVALID_REQUEST, "message": message}
        self.response = JSONResponse({"jsonrpc": "2.0", "id": None, "error": error}, status, headers)


class App:
    def __init__(self, shared: ReloadingGate, host: str) -> None:
        self._shared = shared
        self._own_hosts = {"localhost", "127.0.0.1", "::1", host, socket.gethostname().lower()}
        self._identity = Identity(self.policy.document.http)
        self.users = Users(lambda: self.policy)
        self.draining = False
        self.unanswered = 0  # requests that a shutdown waits for

    @property
    def policy(self) -> Policy:
        return self._shared.gate.policy

    async def follow_policy(self) -> None:
        self._identity = Identity(self.policy.document.http)
        await self.users.follow_policy()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        if not self.users.capacity.can_keep_connections:
            send = _with_connection_close(send)
        try:
            response = self._public_response(request)
            if response is None:
                identity = self._identity
                person = await self._authenticate(request)
                async with self._turn_to_start(request, person):
                    if identity is not self._identity:  # the token may have been withdrawn meanwhile
                        person = await self._authenticate(request)
                    await self._serve(request, await self._user(request, person), send)
                return
        except Refusal as refusal:
            response = refusal.response
        except wire.Rejected as rejected:
            response = JSONResponse({"jsonrpc": "2.0", **rejected.reply}, 400)
        except (ClientDisconnect, TimeoutError):
            response = Response(status_code=408)
        await response(scope, receive, send)

    def _public_response(self, request: Request) -> Response | None:
        """Return the response to a request that needs no token, or None if the request is for MCP."""
        path = request.scope["path"]
        if path == "/healthz":
            return PlainTextResponse("stopping\n", 503) if self.draining else PlainTextResponse("ok\n")
        self._check_host_and_origin(request)
        oauth = self.policy.document.http.oauth
        if oauth and path in (METADATA, f"{METADATA}/mcp"):
            metadata = {
                "resource": self._resource(request),
                "authorization_servers": [oauth.issuer],
                "bearer_methods_supported": ["header"],
            }
            return JSONResponse(metadata | ({"scopes_supported": oauth.scopes} if oauth.scopes else {}))
        if path not in ("/mcp", "/mcp/"):
            raise Refusal(404, "MCP is served at /mcp.")
        return None

    def _check_host_and_origin(self, request: Request) -> None:
        """Refuse requests that a web page makes a browser send, whether across origins or by DNS rebinding."""
        http = self.policy.document.http
        host = _header(request, "host")
        name = re.sub(r":\d+$", "", host).strip("[]")
        listed_hosts = {text.lower() for text in http.hosts}
        if name not in self._own_hosts and name not in listed_hosts and host not in listed_hosts:
            raise Refusal(421, "This Host is not allowed. The operator can list it under http.hosts.")

        origin = _header(request, "origin")
        listed_origins = [text.lower().rstrip("/") for text in http.origins]
        if origin and origin not in (f"http://{host}", f"https://{host}", *listed_origins):
            raise Refusal(403, "This Origin is not allowed. The operator can list it under http.origins.")

    def _resource(self, request: Request) -> str:
        oauth = self.policy.document.http.oauth
        if oauth and oauth.audience.startswith(("https://", "http://")):
            return oauth.audience
        return f"{request.scope['scheme']}://{request.headers['host']}/mcp"

    async def _authenticate(self, request: Request) -> Person:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        person = None
        if scheme.lower() == "bearer":
            person = await self._identity.user_of(token.strip())
        if not person:
            challenge = 'Bearer realm="stockade"'
            if token:
                challenge += ', error="invalid_token"'
            if oauth := self.policy.document.http.oauth:
                place = urlsplit(self._resource(request))
                challenge += f', resource_metadata="{place.scheme}://{place.netloc}{METADATA}/mcp"'
                if oauth.scopes:
                    challenge += f', scope="{" ".join(oauth.scopes)}"'
            raise Refusal(401, "Send a valid token as `Authorization: Bearer TOKEN`.", {"www-authenticate": challenge})
        return person

    def _turn_to_start(self, request: Request, person: Person) -> AbstractAsyncContextManager[None]:
        """Return the queue that a request must pass if it would start its user's sandboxes."""
        if request.method != "POST" or self.users.is_awake(person):
            return nullcontext()
        if self.users.queued >= MAX_QUEUED:
            raise Refusal(429, _FULL, {"retry-after": "5"})
        return self.users.turn_to_start()

    async def _user(self, request: Request, person: Person) -> User:
        if self._shared.gate.stop_reason:
            raise Refusal(403, "The policy does not load under this machine's ceiling. The server's stderr says why.")
        if (
            request.method == "GET" and not self.users.capacity.can_keep_connections
        ):  # a stream would hold its connection
            raise Refusal(429, _FULL, {"retry-after": "5"})
        try:
            user = await self.users.get(person)
        except (PolicyError, BadValue, OSError) as error:
            _log.error("The policy does not load for %r: %s", person.name, error)
            raise Refusal(403, "The policy does not load for this user. The server's stderr says why.") from None
        if not user or user.open_requests >= MAX_OPEN:
            raise Refusal(429, "Too many users or open requests. Try again later.", {"retry-after": "5"})
        return user

    async def _read_body(self, request: Request) -> bytes:
        limit = self.policy.document.limits.request_bytes
        body = bytearray()
        async with asyncio.timeout(BODY_SECONDS):
            async for piece in request.stream():
                body += piece
                if len(body) > limit:
                    raise Refusal(413, f"The message is larger than {size(limit)} (limits.request_bytes).")
        return bytes(body)

    async def _serve(self, request: Request, user: User, send: Send) -> None:
        user.open_requests += 1
        try:
            body = await self._read_body(request)
            user.last_used = time.monotonic()
            # The SDK never sees the token.
            headers = request.scope["headers"]
            request.scope["headers"] = [(name, value) for name, value in headers if name != b"authorization"]
            if request.method == "POST" and wire.is_batch(body):
                await self._serve_batch(request, user, body, send)
                return
            message = wire.parse(body) if request.method == "POST" else None
            if self.draining and _starts_new_work(message):
                raise Refusal(503, _STOPPING, {"retry-after": "1"})
            if message and _starts_new_work(message) and not await self.users.make_room(user):
                raise Refusal(429, _FULL, {"retry-after": "1"})
            if message and _expects_reply(message) and "gzip" in request.headers.get("accept-encoding", ""):
                send = Compressing(send)
            await self._pass_on(request, user, body, message, send)
        finally:
            user.open_requests -= 1
            user.last_used = time.monotonic()

    async def _serve_batch(self, request: Request, user: User, body: bytes, send: Send) -> None:
        # A client of that version sends no header that names it.
        members = wire.split(body, request.headers.get("mcp-protocol-version", wire.BATCH_VERSION))
        if self.draining:
            raise Refusal(503, _STOPPING, {"retry-after": "1"})
        if user.open_requests + len(members) > MAX_OPEN or not await self.users.make_room(user, len(members)):
            raise Refusal(429, "Too many open requests. Try again later.", {"retry-after": "5"})
        user.open_requests += len(members)
        try:
            await Batch(send).serve(members, partial(self._pass_on, request, user))
        finally:
            user.open_requests -= len(members)

    async def _pass_on(
        self, request: Request, user: User, body: bytes, message: wire.Message | None, send: Send
    ) -> None:
        awaited = 1 if message and _expects_reply(message) else 0
        self.unanswered += awaited
        user.calls += awaited
        try:
            await user.sessions.handle_request(dict(request.scope), _replaying(body, request.receive), send)
        finally:
            self.unanswered -= awaited
            user.calls -= awaited


def _with_connection_close(send: Send) -> Send:
    async def closing(message: Message) -> None:
        if message["type"] == "http.response.start":
            message = {**message, "headers": [*message["headers"], (b"connection", b"close")]}
        await send(message)

    return closing


def _header(request: Request, name: str) -> str:
    """Return all values of a header, joined, so that an allowed value cannot hide a second one."""
    return ",".join(request.headers.getlist(name)).lower()


def _is_request(message: wire.Message) -> bool:
    return bool(message.method) and isinstance(message.id, str | int)


def _expects_reply(message: wire.Message) -> bool:
    """Return whether the message gets a reply that ends, unlike a stream of notifications."""
    return _is_request(message) and message.method != "subscriptions/listen"


def _starts_new_work(message: wire.Message | None) -> bool:
    """Return False for what a running call may need: an answer, a cancellation, or a request that resumes it."""
    if message is None:  # not a POST
        return True
    state = (message.params or {}).get("requestState")
    return _is_request(message) and not str(state).startswith(MIDWAY_STATE_PREFIX)


def _replaying(body: bytes, receive: Receive) -> Receive:
    """Return a `receive` that first gives the body that was already read."""
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        if unread:
            return unread.pop()
        return await receive()

    return replay
