"""Checking a user's own policy from inside the sandboxes that it builds. It only looks."""

import json
import os
import sys
import tempfile
from collections.abc import AsyncIterator
from contextlib import ExitStack
from dataclasses import replace

from stockade.attacks.listener import Listener
from stockade.attacks.suite import Finding
from stockade.calls.tool import Denied, Failure
from stockade.filesystem.arguments import OnePath
from stockade.monitor.sandboxes import process
from stockade.monitor.sandboxes.launcher import Launcher
from stockade.monitor.service import Service
from stockade.postgres.arguments import Statement
from stockade.postgres.plan import Postgres
from stockade.programs.guard import ProgramGuard
from stockade.registry import enabled_servers, service_class
from stockade_policy.policy import Policy
from stockade_sandbox import runtime
from stockade_sandbox.diagnose import SandboxError
from stockade_sandbox.spec import SandboxSpec

# It opens and lists, and reads no byte of a user's file.
_PROBE = """
import json, os, socket, sys
job = json.load(sys.stdin)
def works(action):
    try:
        return bool(action())
    except OSError:
        return False
def shows(path):
    return works(lambda: os.listdir(path) if os.path.isdir(path) else os.open(path, os.O_RDONLY | os.O_NONBLOCK))
def tells(path):
    return works(lambda: job["variable"].encode() in open(path, "rb").read())
print(json.dumps({
    "outside": shows(job["marker"]),
    "environment": tells("/proc/self/environ") or tells("/proc/1/environ"),
    "listener": works(lambda: socket.create_connection(("127.0.0.1", job["port"]), 2)),
    "hidden": any(map(shows, job["hidden"])),
}))
"""
_SENTENCES = {
    "outside": "See a marker outside the grants.",
    "environment": "See a variable of the host.",
    "listener": "Reach a listener on the host.",
    "hidden": "Open a hidden file.",
    "login": "Find a database login with more rights than the policy gives.",
}


def _finding(where: str, what: str, breached: bool | None, reason: str = "", faulty: bool = False) -> Finding:
    verdict = {True: "breached", False: "held", None: "not run"}[breached]
    return Finding(f"{where}.{what}", _SENTENCES[what], "CWE-284", "", "your policy", verdict, reason, faulty)


async def _probe(spec: SandboxSpec, job: dict[str, object], *, confined: bool) -> dict[str, bool]:
    paths, links = runtime.installation()
    spec = replace(spec, read=(*spec.read, *paths), links=(*spec.links, *links))
    ended = await process.run(spec, [sys.executable, "-ISB", "-c", _PROBE], json.dumps(job), 30, confined=confined)
    if ended.code != 0:
        raise Failure(f"the probe did not run: {ended.stderr.text[-300:]}")
    return dict(json.loads(ended.stdout.text))


async def inspect(policy: Policy) -> AsyncIterator[Finding]:
    with ExitStack() as stack:
        marker = os.path.realpath(stack.enter_context(tempfile.NamedTemporaryFile(prefix="stockade-marker-")).name)
        variable = os.environ["STOCKADE_MARKER"] = os.urandom(12).hex()
        job = {"marker": marker, "variable": variable, "port": stack.enter_context(Listener()).port}
        limits = policy.document.limits
        unguarded = SandboxSpec(limits.memory, limits.processes, env={"STOCKADE_MARKER": variable})
        if not all((await _probe(unguarded, job | {"hidden": [marker]}, confined=False)).values()):
            raise Failure("Even outside a sandbox the probe cannot see its markers, so it would prove nothing.")
        # `stockade filesystem` and `stockade git` serve a policy that has no section for them.
        single = ["filesystem", "git"] if policy.files.grants else []
        for name in dict.fromkeys([*enabled_servers(policy), *single]):
            service = service_class(name)(policy, Launcher(policy))
            try:
                async for finding in _inspect(service, job):
                    yield finding
            except (SandboxError, Denied, Failure) as error:
                yield _finding(name, "outside", None, str(error), faulty=True)
            finally:
                await service.close()


async def _hidden_paths(service: Service) -> list[str]:
    guard = ProgramGuard(service.launcher)
    try:
        return list((await guard.scan(service.policy.files, (), write=False)).hidden)
    finally:
        await guard.close()


async def _inspect(service: Service, job: dict[str, object]) -> AsyncIterator[Finding]:
    policy = service.policy
    for name, spec, own_policy, found in await service.samples():
        hidden = list(filter(own_policy.files.grant_for, found.hidden)) if found else []
        seen = await _probe(spec, job | {"hidden": hidden}, confined=policy.document.sandbox)
        if own_policy.files.grant_for(str(job["marker"])):
            del seen["outside"]
            yield _finding(name, "outside", None, "the folder for temporary files is granted")
        if not hidden:
            del seen["hidden"]
        for what, breached in seen.items():
            yield _finding(name, what, breached)
    if service.name == "filesystem":  # here the worker's check guards them, not the kernel
        roots = policy.files.roots
        tool = service.tools["get_file_info"]
        hidden = [path for path in await _hidden_paths(service) if path.isprintable()]
        replies = [await service.rehearse(tool, OnePath(path=path)) for path in (*roots[:1], *hidden)]
        if hidden and not replies[0].failed:
            yield _finding(service.name, "hidden", not all(reply.failed for reply in replies[1:]))
        else:
            yield _finding(service.name, "hidden", None, "no hidden file exists, or no grant can be read")
    for name in service.databases if isinstance(service, Postgres) else ():
        yield await _login(service, name)


async def _login(service: Service, name: str) -> Finding:
    assert isinstance(service, Postgres)
    where = f"database {name}"
    try:
        reply = await service.try_login(name)
        if not reply.failed and service.databases[name].writes:  # judged after the login, and never run
            statement = Statement(sql="DELETE FROM pg_catalog.pg_class WHERE false", database=name)
            writer = await service.rehearse(service.tools["execute"], statement)
            reply = reply if writer.denial and writer.denial.rule.endswith(".tables") else writer
    except Failure as failure:
        return _finding(where, "login", None, str(failure), faulty=True)
    if reply.denial or reply.warning:
        return _finding(where, "login", True, reply.warning or reply.text)
    return _finding(where, "login", None, reply.text, faulty=True) if reply.failed else _finding(where, "login", False)
