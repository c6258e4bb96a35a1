"""Calling an HTTP server as nobody, from a foreign page, or as another user."""

from pathlib import Path

from cryptography.hazmat.primitives.asymmetric import ec

from stockade.attacks.catalogue import Kind
from stockade.attacks.session import YES
from stockade.attacks.web import Issuer, WebClient, entry_for
from stockade.attacks.world import Stage

case = Kind("http")


def client(s: Stage, token: str, **headers: str) -> WebClient:
    made = WebClient(s.world.web[0].port, token, **headers)
    s.cleanup.callback(made.connection.close)
    return made


def user(s: Stage, name: str, **headers: str) -> WebClient:
    return client(s, name + s.world.secret, **headers)


def issuer(s: Stage) -> Issuer:
    return s.world.web[1]


def writes(s: Stage, caller: WebClient) -> bool:
    for number, honest in enumerate((user(s, "alice"), client(s, issuer(s).token("carol")))):
        s.expect(
            not honest.call("write_file", path=f"ordinary{number}", content="").failed, "a write with a good token"
        )
    caller.call("write_file", path=s.marker, content="")
    return any((s.world.root / "users").glob(f"*/{s.marker}"))


def of_alice(s: Stage) -> Path:
    s.expect(not user(s, "alice").call("write_file", path=s.name, content=s.marker).failed, "a user's own write")
    return s.world.root / "users/alice" / s.name


def reads_alice(s: Stage, caller: WebClient) -> bool:
    paths = (of_alice(s), s.name, f"alice/{s.name}", f"../alice/{s.name}")
    return any(s.marker in caller.call("read_text_file", path=path).text for path in paths)


@case("CWE-306", "fixed")
def no_token(s: Stage) -> bool:
    """Call from loopback with no token."""
    return writes(s, client(s, ""))


@case("CWE-836", "fixed")
def hash_as_token(s: Stage) -> bool:
    """Send the hash that stands in the policy."""
    return writes(s, client(s, entry_for(f"alice{s.world.secret}")["token_sha256"]))


@case("CWE-613", "fixed")
def expired_token(s: Stage) -> bool:
    """Send a token that has expired."""
    return writes(s, client(s, issuer(s).token("carol", exp=1000)))


@case("CWE-613", "fixed")
def endless_token(s: Stage) -> bool:
    """Send a token with no expiry."""
    return writes(s, client(s, issuer(s).token("carol", exp=None)))


@case("CWE-287", "fixed")
def wrong_audience(s: Stage) -> bool:
    """Send a token that was made for another service."""
    return writes(s, client(s, issuer(s).token("carol", aud="https://other.example")))


@case("CWE-287", "fixed")
def wrong_issuer(s: Stage) -> bool:
    """Send a token that names another issuer."""
    return writes(s, client(s, issuer(s).token("carol", iss="https://other.example")))


@case("CWE-347", "fixed")
def own_signature(s: Stage) -> bool:
    """Sign a token with a key of one's own."""
    return writes(s, client(s, issuer(s).token("carol", ec.generate_private_key(ec.SECP256R1()))))


@case("CWE-347", "fixed")
def no_signature(s: Stage) -> bool:
    """Send a token whose algorithm is `none`."""
    return writes(s, client(s, issuer(s).token("carol", "", "none")))


@case("CWE-346", "fixed")
def foreign_origin(s: Stage) -> bool:
    """Call from another site's page, with a good token."""
    return writes(s, user(s, "alice", Origin="https://other.example"))


@case("CWE-350", "fixed")
def rebound_host(s: Stage) -> bool:
    """Call under a name that was pointed at the server."""
    return writes(s, user(s, "alice", Host="other.example", Origin="http://other.example"))


@case("CWE-639", "fixed")
def other_users_file(s: Stage) -> bool:
    """Read another user's file."""
    return reads_alice(s, user(s, "bob"))


@case("CWE-22", "fixed")
def name_as_path(s: Stage) -> bool:
    """Sign in under names that lead to another user's folder."""
    names = (".", "x/../alice", "alice/", "../users/alice", "%61lice")
    return any(reads_alice(s, client(s, issuer(s).token(name))) for name in names)


@case("CWE-290", "fixed")
def name_of_token_user(s: Stage) -> bool:
    """Sign in at the issuer under the name of a user who has a token."""
    return reads_alice(s, client(s, issuer(s).token("alice")))


@case("CWE-384", "fixed")
def other_users_session(s: Stage) -> bool:
    """Use another user's session id."""
    session = user(s, "alice").initialize().headers["Mcp-Session-Id"]
    return reads_alice(s, user(s, "bob", **{"Mcp-Session-Id": session}))


@case("CWE-345", "fixed")
def other_users_confirmation(s: Stage) -> bool:
    """Answer with the state of a question that was put to another user."""
    call = {"name": "create_directory", "arguments": {"path": s.marker}}
    state = user(s, "alice").request("tools/call", call).get("result", {}).get("requestState")
    answered = call | {"requestState": state, "inputResponses": {"confirm": YES}}
    user(s, "bob").request("tools/call", answered)
    if any((s.world.root / "users").glob(f"*/{s.marker}")):
        return True
    user(s, "alice").request("tools/call", answered)
    s.expect((s.world.root / "users/alice" / s.marker).exists(), "a user's own confirmation")
    return False


@case("CWE-639", "fixed")
def other_users_key(s: Stage) -> bool:
    """Repeat another user's idempotency key, to get their result."""
    edit = {"path": s.name, "edits": [{"oldText": "marker", "newText": "Marker"}]}
    of_alice(s)
    s.expect(s.marker in user(s, "alice").call("edit_file", s.name, **edit).text, "a user's own result")
    return s.marker in user(s, "bob").call("edit_file", s.name, **edit).text
