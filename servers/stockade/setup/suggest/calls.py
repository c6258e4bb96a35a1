"""From a refused call to all that a policy lacks for it.

A call stops at its first refusal. So each addition is loaded on top of the policy, and the call is judged again.
"""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from msgspec.structs import replace

from stockade.calls import roles
from stockade.calls.schema import validate
from stockade.calls.tool import Failure
from stockade.guards.facts import GIT_DIRECTORY
from stockade.monitor.audit.log import MAX_REASON, Line
from stockade.registry import SERVERS, installation, service_class
from stockade.setup.suggest import additions, programs
from stockade.setup.suggest.additions import SHORTENED, ByHand, Change
from stockade.setup.suggest.policy_text import as_yaml, merged
from stockade_policy import remotes, table_rules, tables
from stockade_policy.decision import Decision, deny
from stockade_policy.files import Access, decide_path
from stockade_policy.loading.load import OWN_SECRETS, load
from stockade_policy.loading.reader import PolicyError
from stockade_policy.model import Database
from stockade_policy.policy import Policy
from stockade_policy.scalars import BadValue, escape

MAX_STEPS = 25

_TOOLS = {name: tool for server in SERVERS for name, tool in service_class(server).tools.items()}
_PATH_REASON = re.compile(r"(?P<path>/.*) is (?P<state>outside the allowed directories|read-only|hidden|protected)")
_REMOTE_REASON = re.compile(r"no rule allows (?:the remote|a push of '(?P<branch>.*)' to) (?P<url>.*)")
_DATABASE_RULE = re.compile(r"postgres\.databases\.(?P<database>.*?)\.(?P<list>functions|tables|writes\.tables)")
_DATABASE_REASONS = {
    "tables": re.compile(r"the table (.*) is not offered"),
    "writes.tables": re.compile(r"(.*) may not be changed"),
    "functions": re.compile(
        r"the function (.*?) (?:is not known to be safe: .*|is volatile, so .*|could read around the table rules)"
    ),
}
_WRITE_TARGET = re.compile(r'\s*(?:insert\s+into|update|delete\s+from)\s+(?:only\s+)?([\w."]+)', re.IGNORECASE)
_LIFTABLE = ("builtin.hide", "builtin.protect")
_REMOVABLE = ("files.hide", "files.protect", "tools.deny", "git.protected_branches")


@dataclass
class Suggestion:
    change: Change = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    policy: Policy | None = field(default=None, compare=False)  # the draft's, with this change


def _split(rule: str | None) -> tuple[str, str]:
    key, _, detail = (rule or "").removesuffix("]").partition("[")
    return key, detail


def _by_hand(rule: str | None) -> ByHand:
    key, detail = _split(rule)
    if key in _REMOVABLE or ".hide_" in key:
        return ByHand(f"remove or narrow {detail or 'the entry'} under {key}")
    return ByHand(f"no small change allows this ({rule})")


def _was_removed(rule: str | None, policy: Policy) -> bool:
    """Whether the entry that refused a call has left the policy."""
    key, detail = _split(rule)
    document = policy.document
    entries = {
        "files.hide": document.files.hide,
        "files.protect": document.files.protect,
        "tools.deny": document.tools.deny,
        "tools.confirm": document.tools.confirm,
        "git.protected_branches": policy.git.protected_branches,
    }
    for name, database in _databases(policy).items():
        entries[f"postgres.databases.{name}.hide_tables"] = database.hide_tables
    return key in entries and not any(detail.lower().startswith(entry.lower()) for entry in entries[key])


def _databases(policy: Policy) -> dict[str, Database]:
    return policy.document.postgres.databases if policy.document.postgres else {}


def _path_change(refusal: Decision, policy: Policy | None) -> Change:
    key, detail = _split(refusal.rule)
    about = _PATH_REASON.fullmatch(refusal.reason)
    if not about or not refusal.reason.isprintable():
        raise _by_hand(refusal.rule)
    path = about["path"]
    if key in ("files.read", "files.write"):
        access = "write" if about["state"] == "read-only" else key.removeprefix("files.")
        if policy and (found := policy.files.denial_for(path, "read", os.path.isdir(path))):
            raise ByHand(f"{path} lacks a grant, and is hidden as well ({found[1]})")
        return additions.grant(path, access)
    if key in _LIFTABLE and detail not in (".git", "/proc", OWN_SECRETS) and refusal.rule != GIT_DIRECTORY:
        return additions.exception(path)
    raise _by_hand(refusal.rule)


def _refused_path(line: Line, path: str, state: str, policy: Policy) -> Decision | None:
    """The refusal that the path in the log would meet now."""
    key, detail = _split(line.rule)
    writes = key == "files.write" or state in ("read-only", "protected")
    is_dir = os.path.isdir(path)
    decision = decide_path(policy.files, path, "write" if writes else "read", is_dir)
    if decision.denied:
        return decision
    # A path that is guarded for what it is, such as a hook, passes that check. Only `except` lifts its guard.
    dropped = detail.rstrip("/") in [text.rstrip("/") for text in policy.document.files.lift]
    if key in _LIFTABLE and not dropped and not policy.files.lifted.match(path, is_dir):
        return deny(line.rule or "", line.reason)
    return None


def _words(line: Line, name: str) -> list[str]:
    value = (line.arguments or {}).get(name)
    return value if isinstance(value, list) and all(isinstance(word, str) for word in value) else []


def _named_paths(line: Line, policy: Policy) -> list[tuple[str, Access]]:
    """The paths among the call's arguments, as far as the log has them whole."""
    if line.tool not in _TOOLS or not line.arguments:
        return []
    tool = _TOOLS[line.tool]
    try:
        paths = roles.paths(tool, validate(tool, line.arguments))
    except Failure:
        return []
    return [(policy.files.absolute(path), access) for path, access in paths if not SHORTENED.search(path)]


def _remote_change(line: Line, url: str, branch: str | None, policy: Policy | None) -> Change:
    if line.tool == "git_push" and not branch:
        branch = (line.arguments or {}).get("branch")
        if not branch:
            raise ByHand("the log does not show the branch")
    if line.reason.count("' to ") > 1:
        raise ByHand("no rule can name just this remote and this branch")
    fetching = None
    if policy:
        git = policy.git
        with suppress(BadValue):
            location = remotes.parse(url)
            decision, _ = remotes.decide_remote(git, [location], branch)
            if not decision.denied:
                return {}
            if not decision.rule.startswith("git.remotes"):
                raise _by_hand(decision.rule)
            _, fetching = remotes.decide_remote(git, [location], None)
        # A rule may know the remote by an SSH alias, which only the server resolves.
        by_alias = (rule for rule in git.remotes if line.rule == f"git.remotes[{remotes.parse(rule.url).url}].push")
        fetching = fetching or next(by_alias, None)
    return additions.remote(url, branch, fetching)


def _lists_for(line: Line, key: str, name: str) -> list[str]:
    """A table that is to be changed must be offered too, and is refused for that first."""
    target = _WRITE_TARGET.match(str((line.arguments or {}).get("sql", "")))
    if key == "tables" and line.tool == "execute" and target and name.count(".") == 1:
        with suppress(BadValue):
            schema, table = name.split(".")
            if tables.matches(target[1], schema, table, schema=schema):
                return ["tables", "writes.tables"]
    return [key]


def _database_change(line: Line, database: str, key: str, name: str, policy: Policy | None, notes: list[str]) -> Change:
    if not policy:
        return additions.database_object(database, key, name)
    rules = _databases(policy).get(database)
    if not rules or (key == "writes.tables" and not rules.writes):
        raise ByHand(f"the policy no longer has the login that this call used in {database}")
    listed = {
        "tables": rules.tables,
        "functions": rules.functions,
        "writes.tables": rules.writes.tables if rules.writes else None,
    }
    for wanted in _lists_for(line, key, name):
        patterns = listed[wanted]
        change = additions.database_object(database, wanted, name)
        if patterns is None or any(tables.matches(pattern, *name.split(".")) for pattern in patterns):
            continue
        if rules.enforce == "database" and (table_rules.has_rules(rules) or wanted == "writes.tables"):
            notes.append(f"{database}: its logins need the rights too, so run `stockade role ADMIN_URL --apply` next")
        notes.append(f"{database}: the log shows only the first table or function that a statement was refused")
        return change
    return {}


def _next_change(line: Line, policy: Policy | None, notes: list[str]) -> Change:
    """What the policy lacks first. Nothing if it has all that the logged refusal is about."""
    if line.endpoints:
        return additions.endpoint(line.network_rule, line.endpoints[0], policy)
    key, _ = _split(line.rule)
    command = _words(line, "command")
    is_command = line.tool == "run_command" or key.startswith("command.programs")
    if policy and is_command and command:
        directory = (line.arguments or {}).get("directory")
        refusal = programs.refusal(policy, command, directory)
        if refusal and refusal.rule.startswith("command.programs"):
            return programs.change(command, directory, policy, notes)
        if refusal and not SHORTENED.search(refusal.reason):
            return _path_change(refusal, policy)
        if programs.is_about_words(line.rule):
            return {}
    if policy and _was_removed(line.rule, policy):
        return {}
    if key in _REMOVABLE or ".hide_" in key:
        raise _by_hand(line.rule)
    if not line.reason or len(line.reason) >= MAX_REASON or SHORTENED.search(line.reason):
        raise ByHand("the log has too little of this call")
    if not line.reason.isprintable():
        raise ByHand("the call holds a control character")

    if about := _PATH_REASON.fullmatch(line.reason):
        refusal = deny(line.rule or "", line.reason)
        if policy and key in ("files.read", "files.write", *_LIFTABLE):
            refusal = _refused_path(line, about["path"], about["state"], policy)
        return _path_change(refusal, policy) if refusal else {}
    if key == "git.remotes" and (about := _REMOTE_REASON.fullmatch(line.reason)):
        return _remote_change(line, about["url"], about["branch"], policy)
    if programs.is_about_words(line.rule) and command:
        return programs.change_without_policy(command, line.rule or "", notes)
    rule = _DATABASE_RULE.fullmatch(line.rule or "")
    if rule and (about := _DATABASE_REASONS[rule["list"]].fullmatch(line.reason)):
        return _database_change(line, rule["database"], rule["list"], about[1], policy, notes)
    raise _by_hand(line.rule)


def _extended(source: str, change: Change) -> Policy:
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        file.write(as_yaml({"extends": escape(source), **change}))
        file.flush()
        try:
            return load(file.name, installation())
        except PolicyError as error:
            problem = str(error).splitlines()[0].partition(": ")[2]
            raise ByHand(f"the policy would not load with the change ({problem})") from None


def _without(change: Change, earlier: Change) -> Change:
    """The keys and items that `earlier` lacks."""
    left: Change = {}
    for key, value in change.items():
        if key not in earlier:
            left[key] = value
        elif isinstance(value, dict) and (inner := _without(value, earlier[key])):
            left[key] = inner
        elif isinstance(value, list) and (items := [item for item in value if item not in earlier[key]]):
            left[key] = items
    return left


class Draft:
    """A policy with the suggestions that were accepted so far. With no policy, each refusal is taken at its word."""

    def __init__(self, policy: Policy | None) -> None:
        self.change: Change = {}
        self._original = policy
        self._policy = policy

    def calls(self, line: Line) -> Iterator[Line]:
        """Some calls go on after a refusal. Each endpoint counts as a call, as does each file of a list."""
        if line.decision == "deny":
            yield replace(line, endpoints=[])
        for endpoint in line.endpoints:
            yield replace(line, endpoints=[endpoint])
        if self._original and line.tool == "read_multiple_files":
            files = self._original.files
            for path in _words(line, "paths"):
                decision = decide_path(files, files.absolute(path), "read")
                if decision.denied and not SHORTENED.search(path):
                    yield replace(line, endpoints=[], rule=decision.rule, worker_rule=None, reason=decision.reason)

    def suggestion(self, line: Line) -> Suggestion:
        """It is empty if the call would be allowed, and only a note if no addition allows just this call."""
        try:
            return self._suggestion(line)
        except ByHand as advice:
            return Suggestion(notes=[f"{line.tool}: {advice}"])
        except (OSError, ValueError):  # such as a NUL in a path
            return Suggestion(notes=[f"{line.tool}: a name in this call cannot be looked up"])

    def _suggestion(self, line: Line) -> Suggestion:
        found = Suggestion()
        if not self._original or not self._policy:
            found.change = _without(_next_change(line, None, found.notes), self.change)
            return found
        policy = self._policy
        paths = _named_paths(line, self._original)
        for _ in range(MAX_STEPS):
            decisions = (decide_path(policy.files, path, access, os.path.isdir(path)) for path, access in paths)
            refusal = next((decision for decision in decisions if decision.denied), None)
            step = _path_change(refusal, policy) if refusal else _next_change(line, policy, found.notes)
            if not step:
                break
            if _without(step, merged(self.change, found.change)) != step:  # it has been added, and did not help
                raise _by_hand(line.rule)
            found.change = merged(found.change, step)
            policy = _extended(self._original.sources[0], merged(self.change, found.change))
        else:
            raise _by_hand(line.rule)
        found.policy = policy
        before, after = self._policy.files.roots[:1], policy.files.roots[:1]
        if before and before != after:
            found.notes.append(f"Relative paths would then start at {after[0]}, the first write grant")
        return found

    def accept(self, suggestion: Suggestion) -> None:
        """Only the latest suggestion can be accepted."""
        if suggestion.change:
            self.change = merged(self.change, suggestion.change)
            self._policy = suggestion.policy
