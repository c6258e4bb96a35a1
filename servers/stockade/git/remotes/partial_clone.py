"""Fetching the objects that a partial clone lacks for a call, so that the call can be made again."""

from msgspec.structs import replace

from stockade.calls.text import lines_of, one_line
from stockade.calls.tool import Denied, Failure, Reply
from stockade.git.details import Missing
from stockade.git.remotes.calls import NetworkCalls
from stockade.git.sandboxes import Sandboxes
from stockade.git.tools import TOOLS
from stockade.monitor import checks

MAX_FETCHES = 10  # for one call


class Backfill:
    """Fetches missing objects for one call, and bounds how often that happens."""

    def __init__(self, sandboxes: Sandboxes, network: NetworkCalls, repo_path: str) -> None:
        self._sandboxes = sandboxes
        self._network = network
        self._repo_path = repo_path
        self._fetched: set[str] = set()
        self._fetches = 0

    async def fetch(self, missing: Missing) -> str:
        """Fetch the objects from the first promisor remote that works. Returns why that failed, or "" on success."""
        if self._fetches == MAX_FETCHES:
            return f"{MAX_FETCHES} fetches were not enough. Call again, or ask for less."
        if self._fetched.issuperset(missing.ids):
            return "The remote did not send them."
        by_name = checks.decide_by_tool_name(self._sandboxes.policy, TOOLS["git_fetch"], for_every_user=False)
        if by_name.effect != "allow":
            return f"They were not fetched, since git_fetch is not freely allowed ({by_name.rule})."
        self._fetches += 1
        self._fetched.update(missing.ids)
        first_problem = ""
        for remote in missing.promisors:
            reply = await self._fetch_from(remote, missing.ids)
            if not reply.failed:
                return ""
            problem = lines_of(f"They could not be fetched from {one_line(remote)}: {reply.text}", reply.notice)
            first_problem = first_problem or problem
        return first_problem

    async def _fetch_from(self, remote: str, ids: tuple[str, ...]) -> Reply:
        try:
            return await self._network.fetch_objects(await self._sandboxes.locate(self._repo_path), remote, ids)
        except (Denied, Failure) as error:
            return Reply(str(error), failed=True)


def still_missing(reply: Reply, why: str) -> Reply:
    advice = "The user's own git fetches them when it runs the same command."
    return replace(reply, text=f"{reply.text} {advice}\n{why}")
