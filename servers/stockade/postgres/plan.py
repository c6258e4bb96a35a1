"""The PostgreSQL server as the monitor sees it: a pool for each login, whose sandboxes reach that database alone."""

import dataclasses
import json
import logging
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import parse_qs, quote, unquote

import msgspec
from msgspec.structs import replace

from stockade.calls.arguments import Arguments
from stockade.calls.frames import unpack
from stockade.calls.text import encodable, redact
from stockade.calls.tool import Approval, Failure, Reply, StepFailed, Tool
from stockade.monitor.offering import TableService
from stockade.monitor.sandboxes.launcher import Launcher
from stockade.monitor.sandboxes.pool import NO_REQUESTS, AllowedRequests, Pool, Worker
from stockade.monitor.sandboxes.specs import bare_spec, with_paths
from stockade.monitor.service import Call, Deadline, Plan, Sample
from stockade.postgres import arguments as a
from stockade.postgres import exporting, url
from stockade.postgres.history import store
from stockade.postgres.history.recording import Recorder
from stockade.postgres.history.records import MAX_BYTES, TAKE_BACK, Outcome, Undo
from stockade.postgres.history.store import Store
from stockade.postgres.tools import TOOLS, named_tool
from stockade.postgres.values import as_text
from stockade_policy import table_rules
from stockade_policy.decision import allow, deny
from stockade_policy.loading.checks import PLACEHOLDER
from stockade_policy.model import Database
from stockade_policy.policy import Policy
from stockade_policy.scalars import suggest
from stockade_sandbox.network import Endpoint, forwards
from stockade_sandbox.spec import SandboxSpec

WORKER = "stockade.postgres.worker.main"
CONNECTING_SECONDS = 10.0
MAX_WARNINGS = 100  # how many different warnings are logged
_OIDS = {"number": 1700, "boolean": 16}
_INT4 = 23
_INT8 = 20
_PLAIN_JOB = a.Job()

_log = logging.getLogger(__name__)


def _endpoint(host: str, port: int) -> Endpoint:
    return Endpoint(host.lower(), port, private=True)


class _Login:
    def __init__(self, policy: Policy, setup: a.Setup) -> None:
        self.parameters = setup.parameters
        self.indexes: tuple[str, ...] = ()
        self._policy = policy
        places = url.addresses(setup.parameters)
        self.address = f"{','.join(f'{host}:{port}' for host, port in places)}/{setup.parameters['dbname']}"
        self.authority = url.authority(setup.parameters)
        self._sockets = [url.socket_path(host, port) for host, port in places if host.startswith("/")]
        self._endpoints = tuple(_endpoint(host, port) for host, port in places if not host.startswith("/"))
        if policy.document.sandbox and self._endpoints:
            # libpq connects to `hostaddr` and checks the certificate against `host`.
            inside = forwards(self._endpoints)
            routes = [("", port) if host.startswith("/") else inside[_endpoint(host, port)] for host, port in places]
            relayed = {
                "hostaddr": ",".join(host for host, _ in routes),
                "port": ",".join(str(port) for _, port in routes),
            }
            setup = replace(setup, parameters=setup.parameters | relayed)
        self._setup = setup
        self.pool = Pool(self._spawn, self._sockets)

    def spec(self) -> SandboxSpec:
        files = [self.parameters[key] for key in url.CERTIFICATE_FILES if key in self.parameters]
        spec = with_paths(self._policy, bare_spec(self._policy), read=[*files, *self._sockets])
        return dataclasses.replace(spec, network=self._endpoints, unix_sockets=bool(self._sockets))

    def _spawn(self) -> Worker:
        document = self._policy.document
        return Worker(WORKER, self.spec(), self._setup, document.limits, confined=document.sandbox)


class Postgres(TableService):
    name = "postgres"
    tools = TOOLS

    def __init__(self, policy: Policy, launcher: Launcher) -> None:
        super().__init__(policy, launcher)
        self.databases: dict[str, Database] = policy.document.postgres.databases if policy.document.postgres else {}
        self._named = {
            name: (owner, query) for owner, db in self.databases.items() for name, query in db.queries.items()
        }
        omitted = ("database",) if len(self.databases) < 2 else ()
        listed = "" if omitted else f" Databases: {', '.join(self.databases)}."
        self.tools = {
            name: replace(tool, omit=omitted, description=tool.description + listed) for name, tool in TOOLS.items()
        }
        self.tools |= {name: named_tool(name, query) for name, (_, query) in self._named.items()}
        self._logins: dict[tuple[str, bool], _Login] = {}
        self._stores: dict[str, Store] = {}  # by address
        self._warned: set[str] = set()
        exports = policy.files.write_roots and any(database.export for database in self.databases.values())
        self._files = None
        if exports:
            from stockade.filesystem.plan import Filesystem  # only an export needs that server's code

            self._files = Filesystem(policy, launcher)

    def _login(self, name: str, *, write: bool = False) -> _Login:
        if (name, write) not in self._logins:
            database = self.databases[name]
            key = f"postgres.databases.{name}.writes.url" if write else f"postgres.databases.{name}.url"
            if problem := self.policy.out_of_service.get(key):
                raise Failure(f"The database '{name}' is out of service: {problem}")
            address = database.writes.url if write and database.writes else database.url
            parameters = url.complete(address, verify_tls=database.verify_tls)
            reader = self._login(name).parameters["user"] if write else ""
            writes = database.writes and replace(database.writes, url="")
            bare = replace(database, url="", writes=writes, timeout=min(database.timeout, url.timeout(address)))
            self._logins[name, write] = _Login(
                self.policy, a.Setup(name, parameters, bare, reader, self._role_options(name))
            )
        return self._logins[name, write]

    def _role_options(self, name: str) -> tuple[str, ...]:
        database = self.databases[name]
        if not self.policy.source or not (table_rules.has_rules(database) or database.writes or database.monitor):
            return ()
        which = ("--database", name) if len(self.databases) > 1 else ()
        return "--policy", encodable(self.policy.source), *which

    def offers(self, tool: Tool) -> bool:
        if tool.arguments is a.Export:
            return bool(self._files)
        usable = [database for database in self.databases.values() if database.writes or not tool.mutates]
        return bool(usable) and "/" not in tool.name

    def _database_for(self, tool: Tool, arguments: Arguments) -> str:
        if not isinstance(arguments, a.InDatabase):
            return self._named[tool.name][0]
        if arguments.database in self.databases:
            return arguments.database
        if len(self.databases) == 1 and not arguments.database:
            return next(iter(self.databases))
        raise Failure(f"Say which database, with `database`. {suggest(arguments.database, self.databases)}")

    def uses_grants(self, tool: Tool) -> bool:
        return False

    def plan(self, tool: Tool, arguments: Arguments) -> Plan:
        if not self.databases:
            return Plan(deny("postgres", "no database is granted", "The user can give a URL, or set DATABASE_URL."))
        name = self._database_for(tool, arguments)
        rule = f"postgres.databases.{name}"
        if isinstance(arguments, a.Export):
            return self._plan_export(name)
        if tool.mutates and not self.databases[name].writes:
            return Plan(deny(f"{rule}.writes", f"the database '{name}' is read-only", "Use query."))
        deadline = Deadline(self.databases[name].timeout + CONNECTING_SECONDS, f"{rule}.timeout")
        if tool.mutates:  # a write may be run twice, to find the values that differ on each run
            return Plan(allow(f"{rule}.writes"), deadline._replace(seconds=2 * deadline.seconds))
        return Plan(allow(rule), deadline)

    def _plan_export(self, name: str) -> Plan:
        rule = f"postgres.databases.{name}.export"
        limits = self.databases[name].export
        if not limits:
            return Plan(deny(rule, f"'{name}' may not be exported", "The user can add `export: {max_rows: N}` to it."))
        return Plan(allow(rule), Deadline(limits.timeout + CONNECTING_SECONDS, f"{rule}.timeout"))

    async def _export(self, tool: Tool, arguments: a.Export, approval: Approval, *, act: bool) -> Reply:
        assert self._files  # or the gate would have refused the path
        read = partial(self._send, tool, arguments, act=act)
        saved = await exporting.export(read, partial(self._files.save, arguments.path, approval, act=act))
        return saved if act or saved.failed else await read()

    async def rehearse(self, tool: Tool, arguments: Arguments) -> Reply:
        if isinstance(arguments, a.Export):
            reply = await self._export(tool, arguments, Approval(), act=False)
        else:
            reply = await self._send(tool, arguments, act=False)
        if reply.failed and not reply.denial:
            raise Failure(reply.text)
        return reply

    async def run(self, tool: Tool, arguments: Arguments, call: Call) -> Reply:
        if isinstance(arguments, a.Export):
            return await self._export(tool, arguments, call.approval, act=True)
        if isinstance(arguments, a.Execute):
            return await self._execute(tool, arguments, call.approval)
        return await self._send(tool, arguments, act=True)

    async def try_login(self, name: str) -> Reply:
        """Run a trivial query, for `stockade attack`. The reply shows if the login was refused, or drew a warning."""
        return await self._send(TOOLS["query"], a.Query(sql="SELECT 1", database=name), act=True)

    def _recorder(self, name: str, approval: Approval) -> tuple[Recorder, Store]:
        address = self._login(name, write=True).address
        if address not in self._stores:
            self._stores[address] = store.for_database(self.policy, address)
        return Recorder(self.policy, self._stores[address], approval, name, address), self._stores[address]

    async def _execute(self, tool: Tool, arguments: a.Execute, approval: Approval) -> Reply:
        recorder, history = self._recorder(self._database_for(tool, arguments), approval)
        room = history.room(self.policy.history) if self.policy.history else MAX_BYTES
        reply = await self._send(tool, arguments, recorder.allowed, a.Job(approval=approval, room=room), act=True)
        if reply.changed and recorder.numbers:
            return replace(reply, changed=replace(reply.changed, change=approval.change))
        return reply

    def writers(self) -> dict[str, str]:
        """Return the names of the writable databases, by address."""
        found = {}
        for name, database in self.databases.items():
            with suppress(Failure):  # it is out of service
                if database.writes:
                    found[self._login(name, write=True).address] = name
        return found

    async def take_back(self, address: str, undo: Undo, approval: Approval) -> Outcome:
        name = self.writers().get(address)
        if name is None:
            causes = "".join(f" {key}: {why}" for key, why in self.policy.out_of_service.items())
            raise Failure(f"The policy has no writer for {address} now.{causes}")
        recorder, _ = self._recorder(name, approval)
        login = self._login(name, write=True)
        try:
            return await login.pool.step(TAKE_BACK, undo, a.Job(), allowed=recorder.allowed)
        except StepFailed as failed:
            raise Failure(redact(failed.reply.text, [login.parameters.get("password", "")])) from None

    async def _send(
        self,
        tool: Tool,
        arguments: Arguments,
        allowed: AllowedRequests = NO_REQUESTS,
        job: a.Job = _PLAIN_JOB,
        *,
        act: bool,
    ) -> Reply:
        login = self._login(self._database_for(tool, arguments), write=tool.name == "execute")
        values: a.Values = ()
        if tool.name in self._named:
            arguments, values = self._bind(tool, arguments)
            tool = TOOLS["query"]
        elif isinstance(arguments, a.Statement):
            values = tuple(
                (json.dumps(value), a.LIST) if isinstance(value, list) else (as_text(value), 0)
                for value in arguments.params
            )
            arguments = replace(arguments, params=())
        reply = await login.pool.call(
            tool, arguments, replace(job, values=values, indexes=login.indexes), act=act, allowed=allowed
        )
        if reply.data:
            login.indexes = unpack(reply.data, tuple[str, ...])
        if reply.warning and reply.warning not in self._warned and len(self._warned) < MAX_WARNINGS:
            self._warned.add(reply.warning)
            _log.warning("%s", reply.warning)
        if reply.failed and not reply.denial:
            reply = replace(reply, text=redact(reply.text, [login.parameters.get("password", "")]))
        return reply

    def _bind(self, tool: Tool, arguments: Any) -> tuple[a.Query, a.Values]:
        query = self._named[tool.name][1]
        names = list(query.parameters)
        sql = PLACEHOLDER.sub(lambda found: f"${names.index(found[1]) + 1}" if found[1] else "%", query.sql)
        values = []
        for value, kind in zip(msgspec.structs.astuple(arguments), query.parameters.values(), strict=False):
            oid = _OIDS.get(kind, 0)
            if kind == "integer":  # the type that PostgreSQL would give the same literal
                oid = _INT4 if abs(value) < 1 << 31 else _INT8
            values.append((as_text(value), oid))
        return a.Query(sql=sql, offset=getattr(arguments, "offset", 0)), tuple(values)

    def resource_uri(self, name: str, table: str) -> str:
        which = f"?database={quote(name, '')}" if len(self.databases) > 1 else ""
        return f"postgres://{self._login(name).authority}/{quote(table, '')}/schema{which}"

    def resource_arguments(self, uri: str) -> dict[str, str]:
        path, _, query = uri.partition("?")
        if not path.startswith("postgres://") or not path.endswith("/schema") or path.count("/") < 4:
            raise Failure("A resource's URI is postgres://USER@HOST:PORT/TABLE/schema.")
        return {"table": unquote(path.split("/")[-2]), "database": parse_qs(query).get("database", [""])[0]}

    async def samples(self) -> list[Sample]:
        samples = []
        for name in self.databases:
            with suppress(Failure):  # it is out of service, which each call says
                samples.append(Sample(f"database {name}", self._login(name).spec(), self.policy))
        return samples

    def warm(self) -> None:
        for name in list(self.databases)[:1]:
            try:
                self._login(name).pool.warm()
            except Failure as failure:
                _log.error("%s", failure)

    async def close(self) -> None:
        for login in self._logins.values():
            await login.pool.retire()
        for history in self._stores.values():
            history.close()
        if self._files:
            await self._files.close()
