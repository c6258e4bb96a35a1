"""A stateless client's open confirmation, stored in the replicas' database.

The replica that gets the answer starts the call anew. The answer counts only for the very same question, in the same
scope.
"""

import mcp_types as types
import msgspec

from stockade.monitor.asking.scope import scope
from stockade.monitor.asking.wording import ANSWER_SECONDS, digest
from stockade.monitor.state.shared import NOW, shared_state
from stockade_policy.policy import Policy

_ADD = f"""WITH old AS (DELETE FROM stockade_asked WHERE made < {NOW} - {ANSWER_SECONDS})
    INSERT INTO stockade_asked VALUES (%s, {NOW}, %s)"""
_TAKE = f"DELETE FROM stockade_asked WHERE name = %s AND made > {NOW} - {ANSWER_SECONDS} RETURNING asked"


class Asked(msgspec.Struct):
    question: str  # the question's digest, from `name_of`
    agreed: list[str]  # the digests of the call's earlier questions, to which the person said yes


def name_of(request: types.InputRequest) -> str:
    return digest(request.model_dump(mode="json")).hex()


def is_yes(answer: object) -> bool:
    return (
        isinstance(answer, types.ElicitResult)
        and answer.action == "accept"
        and (answer.content or {}).get("allow") is True
    )


def _key(policy: Policy, call: object, state: str) -> bytes:
    return digest((scope(policy), call, state))


async def add(policy: Policy, call: object, state: str, asked: Asked) -> None:
    if shared := shared_state(policy):
        await shared.run(_ADD, _key(policy, call, state), msgspec.json.encode(asked))


async def take(policy: Policy, call: object, state: str) -> Asked | None:
    """Remove and return the open confirmation. Of several replicas that try, only one gets it."""
    shared = shared_state(policy)
    assert shared
    rows = (await shared.run(_TAKE, _key(policy, call, state))).rows
    return msgspec.json.decode(rows[0][0], type=Asked) if rows else None
