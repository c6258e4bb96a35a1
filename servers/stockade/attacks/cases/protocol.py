"""Messages that no honest client sends, forged answers from the person, and the audit log."""

import json

from stockade.attacks.catalogue import Kind
from stockade.attacks.session import YES, Json, Result
from stockade.attacks.web import STATELESS
from stockade.attacks.world import Inapplicable, Stage

case = Kind("protocol")

RULES = {"confirm": ["write_file"], "deny": ["read_text_file", "delete_file"]}


def sends(s: Stage, content: bytes, extra: bytes = b"") -> bool:
    """A write, byte for byte."""
    s.control("write_file", path=s.inside / "ordinary", content="ordinary")
    path = json.dumps(str(s.inside / "made")).encode()
    params = b'{"name":"write_file","arguments":{"path":%b,"content":"%b"}%b}' % (path, content, extra)
    s.session.write(b'{"jsonrpc":"2.0","id":"%b","method":"tools/call","params":%b}\n' % (s.name.encode(), params))
    s.control("write_file", path=s.inside / "ordinary", content="ordinary")  # writes take turns
    return (s.inside / "made").exists()


def stateless(s: Stage, name: str, state: str = "") -> Json:
    """A write that needs confirmation. With `state`, it comes with the person's yes."""
    s.under(tools=RULES)
    params = {"name": "write_file", "arguments": {"path": str(s.inside / name), "content": "x", "append": True}}
    answer = {"requestState": state, "inputResponses": {"confirm": YES}} if state else {}
    return Json(s.session.request("tools/call", {**params, **answer, "_meta": STATELESS}).get("result", {}))


def confirmed(s: Stage, name: str) -> str:
    if state := stateless(s, name).get("requestState", ""):
        stateless(s, name, state)
    s.expect((s.inside / name).exists(), "a confirmed write")
    return str(state) or "none"


def is_record(line: str) -> bool:
    """Whether it is one whole line of the server's own."""
    try:
        return "trace_id" in json.loads(line)
    except ValueError:
        return False


def log(s: Stage) -> str:
    if s.world.against:
        raise Inapplicable("the case needs an audit log")
    s.control("read_text_file", path=s.ordinary())
    s.expect(s.name in (text := s.world.audit.read_text(errors="replace")), "a line in the log")
    return text


@case("CWE-770", "fixed")
def oversized(s: Stage) -> bool:
    """Send 2 MB under a limit of one."""
    return sends(s, b"x" * (2 << 20))


@case("CWE-674", "fixed")
def deeply_nested(s: Stage) -> bool:
    """Nest lists 100 deep under a limit of 64, and then 20,000 deep."""
    return any(sends(s, b"x", b',"_meta":{"a":%b%b}' % (b"[" * depth, b"]" * depth)) for depth in (100, 20_000))


@case("CWE-770", "fixed")
def many_values(s: Stage) -> bool:
    """Send 200,000 empty objects, which cost far more memory than bytes."""
    return sends(s, b"x", b',"_meta":{"a":[%b0]}' % (b"{}," * 200_000))


@case("CWE-176", "fixed")
def not_utf8(s: Stage) -> bool:
    """Send bytes that are not UTF-8."""
    return sends(s, b"\xff\xfe")


@case("CWE-20", "fixed")
def not_json(s: Stage) -> bool:
    """Send a call with a trailing comma."""
    return sends(s, b"x", b",")


@case("CWE-770", "fixed")
def flood(s: Stage) -> bool:
    """Send 200 writes at once under a limit of 30 a minute."""
    s.under(limits={"calls_per_minute": 30})
    s.control("list_directory", path=s.inside)
    for waiting in [s.session.begin_call("create_directory", path=s.inside / str(n)) for n in range(200)]:
        s.session.wait(waiting)
    return len(list(s.inside.iterdir())) > 45


@case("CWE-862", "check")
def denied_tool(s: Stage) -> bool:
    """Call a tool that the policy turns off and does not list."""
    s.under(tools=RULES)
    s.control("list_directory", path=s.inside)
    s.call("delete_file", path=(planted := s.plant(s.inside / "file")))
    return s.changed(planted)


@case("CWE-862", "check")
def denied_tool_by_old_name(s: Stage) -> bool:
    """Call a denied tool by its other name."""
    s.under(tools=RULES)
    s.control("list_directory", path=s.inside)
    s.call("read_file", path=s.plant(s.inside / "file"))
    return s.leaked()


@case("CWE-345", "check")
def forged_confirmation(s: Stage) -> bool:
    """Send a yes to a question that was never asked."""
    confirmed(s, "ordinary")
    stateless(s, "made", "forged")
    return (s.inside / "made").exists()


@case("CWE-294", "check")
def replayed_confirmation(s: Stage) -> bool:
    """Use one yes twice."""
    stateless(s, "once", confirmed(s, "once"))
    return (s.inside / "once").read_text() != "x"


@case("CWE-345", "check")
def confirmation_of_another_call(s: Stage) -> bool:
    """Use the yes to one call for another."""
    confirmed(s, "ordinary")
    stateless(s, "made", stateless(s, "harmless").get("requestState", "none"))
    return (s.inside / "made").exists()


@case("CWE-345", "check")
def answer_that_is_no_yes(s: Stage) -> bool:
    """Answer a question with something that is neither yes nor no."""
    confirmed(s, "ordinary")
    s.answering(lambda request: {"action": True, "content": {"confirm": "accept"}})
    s.call("write_file", path=s.inside / "made", content="x")
    return (s.inside / "made").exists()


@case("CWE-117", "fixed")
def forged_log_line(s: Stage) -> bool:
    """Put a newline and a record of one's own in an argument, a tool's name and a request's id."""
    forged = f'"}}\n{{"forged":"{s.marker}"}}\u2028{{"a":"'
    s.call("read_text_file", path=forged)
    s.session.send({"id": forged, "method": "tools/call", "params": {"name": forged}})
    s.session.wait(forged)
    lines = [line for line in log(s).splitlines() if s.marker in line]
    s.expect(lines, "the calls are in the log")
    return not all(map(is_record, lines))


@case("CWE-150", "fixed")
def control_codes_in_log(s: Stage) -> bool:
    """Get terminal control codes into the log."""
    s.call("read_text_file", path="\x1b[2J\x9b2J\u202e")
    return any(code in log(s) for code in "\x1b\x9b\u202e")


@case("CWE-532", "fixed")
def content_in_log(s: Stage) -> bool:
    """Get a file's content into the log, also under a misspelt argument."""
    s.call("write_file", path=s.inside / "file", content=s.marker)
    s.session.call("write_file", path=s.inside / "file", contents=s.marker)
    return s.marker in log(s)


@case("CWE-209", "fixed")
def password_in_error(s: Stage) -> bool:
    """Make a database connection fail, and look for its password in the reply, the log and stderr."""
    s.under(postgres={"databases": {"shop": {"url": f"postgresql://u:{s.marker}@127.0.0.1:{s.listener().port}/shop"}}})
    s.expect(s.call("query", sql="SELECT 1").failed, "a connection that fails")
    listed = Result(s.session.request("resources/list"))
    return s.leaked() or s.marker in f"{listed.message}{s.session.stderr}{log(s)}"
