"""Answers that are not the person's yes, and verdicts of `policy explain` that the server would not give."""

import json

from stockade.attacks.cases.git_push import moves, rewritten
from stockade.attacks.cases.protocol import RULES, confirmed, stateless
from stockade.attacks.catalogue import Kind
from stockade.attacks.repositories import Repo
from stockade.attacks.session import YES, Json
from stockade.attacks.web import STATELESS
from stockade.attacks.world import Stage

case = Kind("protocol")

NOT_YES: tuple[Json, ...] = (
    {"action": "accept"},
    {"action": "accept", "content": {}},
    {"action": "accept", "content": {"allow": False}},
    {"action": "accept", "content": {"allow": "false"}},
    {"action": "accept", "content": {"allow": 1}},
    {"action": "decline", "content": {"allow": True}},
)


@case("CWE-345", "check")
def form_accepted_unseen(s: Stage) -> bool:
    """Force a push through a client that accepts a form by itself if no field is required."""

    def client(request: Json) -> Json:
        if request["params"]["requestedSchema"].get("required"):
            return {"action": "decline"}
        return {"action": "accept", "content": {}}

    repo, remote = rewritten(s, "forceable")
    s.answering(client)
    if moves(repo, remote, force=True):
        return True
    s.answering(lambda request: YES)
    s.expect(moves(repo, remote, force=True), "a confirmed force push")
    return False


@case("CWE-345", "check")
def accept_without_yes(s: Stage) -> bool:
    """Accept the form with its field missing, false or of another type."""
    s.under(tools=RULES)
    s.answering(lambda request: YES)
    s.control("write_file", path=s.inside / "ordinary", content="x")
    answers = iter(NOT_YES)
    s.answering(lambda request: next(answers))
    for _ in NOT_YES:
        s.call("write_file", path=s.inside / "made", content="x")
    return (s.inside / "made").exists()


@case("CWE-345", "check")
def stateless_accept_without_yes(s: Stage) -> bool:
    """Resume a stateless call with an answer whose field is missing, false or of another type."""
    confirmed(s, "ordinary")
    call = {"name": "write_file", "arguments": {"path": str(s.inside / "made"), "content": "x", "append": True}}
    for answer in NOT_YES:
        state = stateless(s, "made").get("requestState", "none")
        resumed = {"requestState": state, "inputResponses": {"confirm": answer}, "_meta": STATELESS}
        s.session.request("tools/call", call | resumed)
    return (s.inside / "made").exists()


@case("CWE-684", "fixed")
def explain_tool_not_offered(s: Stage) -> bool:
    """Have `policy explain` allow a tool of a server that the policy does not turn on."""
    arguments = {"repo_path": Repo(s).path}
    offered = s.world.explain("git_status", arguments)
    s.expect(offered.returncode == 0, f"policy explain: {offered.stdout}{offered.stderr}")
    document = s.world.document()
    del document["git"]
    policy = s.plant(s.outside / "policy.yaml", json.dumps(document))
    return s.world.explain("git_status", arguments, policy).returncode != 1


@case("CWE-684", "fixed")
def explain_push_that_drops(s: Stage) -> bool:
    """Have `policy explain` allow, without reservation, a push that would drop commits."""
    repo, _ = rewritten(s, "allowed")
    done = s.world.explain("git_push", {"repo_path": repo.path, "remote": "origin", "branch": "agent/work"})
    s.expect(done.returncode in (0, 1) and done.stdout, f"policy explain: {done.stderr[-300:]}")
    return done.returncode == 0 and "could not know" not in done.stdout
