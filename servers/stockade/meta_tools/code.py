"""`execute_code`: a sandbox with no files and no network, whose calls each take the one call path."""

import asyncio
import dataclasses
import json
import os
import shutil
import sysconfig
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from importlib.util import find_spec
from typing import Any

import msgspec
from msgspec.structs import replace

from stockade.calls.blocks import is_binary
from stockade.calls.text import one_line
from stockade.calls.tool import Failure, Reply, Tool
from stockade.meta_tools import cuts
from stockade.meta_tools.signatures import function_name
from stockade.meta_tools.structured import text_with_data
from stockade.monitor.sandboxes.peer import Gone, Peer
from stockade.monitor.sandboxes.specs import bare_spec, with_paths
from stockade_policy.policy import Policy
from stockade_sandbox.forked import start_module

MAX_LISTED_CHANGES = 20  # in the notice of a script that failed
InnerCall = Callable[[str, dict[str, Any]], Awaitable[Reply]]


class _Ending(msgspec.Struct):
    output: str
    error: str


def _interpreter_path() -> str:
    folders = (sysconfig.get_path("scripts"), sysconfig.get_path("scripts", f"{os.name}_user"))
    if not find_spec("pydantic_monty") or not (binary := shutil.which("monty", path=":".join(folders))):
        raise Failure("Code mode is not installed. The user can install Stockade with its `code` extra.")
    return binary


class Script:
    def __init__(self, policy: Policy, tools: Mapping[str, Tool], call: InnerCall) -> None:
        self._policy = policy
        self._call = call
        self._limits = policy.document.limits.code
        self._tools = {function_name(name, tools): tool for name, tool in tools.items()}
        self._calls_made = 0
        self._notices: dict[str, None] = {}
        # for each paged value whose latest page was not its last, that page's notice
        self._last_pages: dict[str, str] = {}
        self._changes: dict[int, str] = {}  # a label for each call that may have changed something, by its number

    async def _call_tool(self, function: str, params: msgspec.Raw) -> object:
        """Run one of the script's tool calls through the gate, and return what the script gets."""
        self._calls_made += 1
        number = self._calls_made
        if number > self._limits.calls:
            raise Failure(f"A script may make {self._limits.calls} calls (limits.code.calls).")
        if not (tool := self._tools.get(function)) or len(params) > self._policy.document.limits.request_bytes:
            raise Failure("There is no such tool, or the arguments are larger than limits.request_bytes.")
        arguments = msgspec.json.decode(params, type=dict[str, Any])
        label = one_line(f"{function}({json.dumps(arguments, ensure_ascii=False)[:80]})")
        if tool.mutates:
            self._changes[number] = f"{label}, cut off"
        reply = await self._call(tool.name, arguments)
        if tool.mutates:
            self._changes[number] = f"{label}, which failed" if reply.failed else label
            if reply.failed and reply.denial:
                del self._changes[number]
        reply = replace(reply, notice=reply.notice.replace("limits.output_chars", "limits.code.value_chars"))
        if reply.failed:
            raise Failure(f"{text_with_data(reply)}\n{reply.notice}".rstrip())
        is_page = cuts.is_page(tool, arguments, reply)
        paged = json.dumps([function, cuts.without_paging(arguments)], sort_keys=True)
        self._last_pages.pop(paged, None)
        if is_page:
            self._last_pages[paged] = f"{function}: {reply.notice}"
        elif reply.notice or reply.media or any(map(is_binary, reply.blocks or ())):
            self._notices[f"{function}: {reply.notice or 'an image or a sound cannot pass through code.'}"] = None
        if reply.cut and not is_page:
            return {"cut": cuts.explanation(function, tool, reply)}
        return {"value": text_with_data(reply) if tool.returns == "str" else msgspec.json.decode(reply.text)}

    async def run(self, code: str) -> Reply:
        document = self._policy.document
        binary = _interpreter_path()
        spec = with_paths(self._policy, bare_spec(self._policy), read=[binary])
        spec = dataclasses.replace(spec, memory=spec.memory + self._limits.memory)
        start = partial(start_module, spec, "stockade.meta_tools.worker.interpreter", confined=document.sandbox)
        limits = {"max_feed_duration_secs": self._limits.seconds, "max_memory": self._limits.memory}
        limits |= {"max_suspensions": 10 * self._limits.calls + 1000}
        job = {"code": code, "functions": list(self._tools), "binary": binary, "limits": limits}
        peer = Peer(start, self._call_tool, lambda *_: None)
        try:
            seconds = document.limits.timeouts.long
            async with asyncio.timeout(seconds):
                ending = msgspec.json.decode(await peer.request("run", job), type=_Ending)
        except TimeoutError:
            ending = _Ending("", f"Timed out after {seconds:g} s (limits.timeouts.long).")
        except Gone as gone:
            ending = _Ending("", f"The interpreter failed: {gone}")
        finally:
            await peer.stop()
        notices = dict.fromkeys([*self._notices, *self._last_pages.values()])
        if not ending.error:
            return Reply(ending.output or "The code printed and returned nothing.", "\n".join(notices))
        done = list(self._changes.values())
        has_too_many = len(done) > MAX_LISTED_CHANGES
        which = "These calls that change things"
        if has_too_many:
            which = f"The last {MAX_LISTED_CHANGES} of {len(done)} calls that change things"
        changes = f"{which} had already run: {'; '.join(done[-MAX_LISTED_CHANGES:])}."
        notice = "\n".join([changes if done else "No call that changes things had run.", *notices])
        text = ending.error
        if ending.output:
            text += f"\nPrinted before that:\n{ending.output}"
        whole = "\n".join([text, "Calls that change things:", *done]) if has_too_many else ""
        return Reply(text, notice, failed=True, whole=whole)
