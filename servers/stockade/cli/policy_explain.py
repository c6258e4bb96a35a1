"""`stockade policy explain`: the verdict on one call."""

import asyncio
import json
import sys

from stockade.assembly import build_gate
from stockade.cli.common import UserError, as_user_errors, load_policy, say
from stockade.registry import SERVERS, enabled_servers
from stockade_policy.decision import Decision, deny
from stockade_policy.policy import Policy


def explain(file: str, tool: str, arguments: str) -> None:
    try:
        raw = json.loads(arguments)
        json.dumps(raw, ensure_ascii=False).encode()  # as on the wire, a lone surrogate is an error
    except (ValueError, RecursionError) as error:
        raise UserError(f"The arguments are not JSON: {error}") from None
    if not isinstance(raw, dict):
        raise UserError("""The arguments must be a JSON object, such as '{"path": "README.md"}'.""")

    with as_user_errors():
        decision, unknown = asyncio.run(_explain(load_policy(file), tool, raw))
    verdict = {"allow": "allowed", "confirm": "allowed, if a person confirms,", "deny": "denied"}[decision.effect]
    say(f"{verdict} by {decision.rule}", "red" if decision.denied else "green")
    if decision.denied:
        say(decision.refusal)
        sys.exit(1)
    if unknown:
        say(unknown, "yellow")


async def _explain(loaded: Policy, tool: str, raw: dict[str, object]) -> tuple[Decision, str]:
    """As `stockade serve` would answer. A policy that turns no server on is one for the single servers."""
    served = enabled_servers(loaded) or list(SERVERS)
    gate = build_gate(loaded, served)
    try:
        name, _ = gate.unwrap(tool, raw)
        for key, server in SERVERS.items():
            if key not in served and name in server.tools.split() and name not in gate.tools:
                instead = f"The user can add a `{key}` section to the policy."
                return deny(key, f"`stockade serve` does not offer {name} under this policy", instead), ""
        return await gate.explain(tool, raw)
    finally:
        await gate.close()
