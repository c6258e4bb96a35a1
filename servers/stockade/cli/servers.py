"""The commands that serve MCP."""

import os
from collections.abc import Sequence

from msgspec.structs import replace

from stockade.assembly import build_gate
from stockade.calls.text import printable
from stockade.calls.tool import Denied
from stockade.cli.common import UserError, as_user_errors, load_policy
from stockade.collector import collector_off
from stockade.guards.git_directories import top_of
from stockade.monitor import diagnostics
from stockade.monitor.gate import Gate
from stockade.protocol.start import serve
from stockade.registry import enabled_servers, installation
from stockade_policy import scalars
from stockade_policy.decision import deny
from stockade_policy.files import Grant
from stockade_policy.loading import grants
from stockade_policy.loading.load import load
from stockade_policy.model import Database, Document, FilesSection, Postgres
from stockade_policy.policy import Policy


def _policy_for(directories: Sequence[str], policy_file: str | None, *, read_only: bool = False) -> Policy:
    """Load the policy and narrow it to the directories. With no policy file, the directories become the grants."""
    with as_user_errors():
        paths = tuple(scalars.path(directory, os.getcwd()) for directory in directories)
        policy = load_policy(
            policy_file, Document(1, FilesSection(read=paths) if read_only else FilesSection(write=paths))
        )
        files = policy.files
        warnings = list(policy.warnings)
        if policy_file and paths:
            files = grants.narrow(files, paths, warnings)
    if paths and not files.grants:
        raise UserError(f"None of these directories exists: {', '.join(paths)}")
    return replace(policy, files=grants.read_only(files) if read_only else files, warnings=tuple(warnings))


def filesystem(directories: tuple[str, ...], read_only: bool, trust_roots: bool, policy_file: str | None) -> None:
    diagnostics.start()

    def gate_for(paths: Sequence[str]) -> Gate:
        with as_user_errors():
            return build_gate(_policy_for(paths, policy_file, read_only=read_only), ["filesystem"])

    def for_roots(paths: Sequence[str] | None) -> Gate:
        if paths is None:
            # This gate only lists tools. Any grant makes it list those that a root would allow.
            policy = _policy_for((), None)
            files = replace(policy.files, grants=(Grant("/usr", write=not read_only),))
            return build_gate(replace(policy, files=files), ["filesystem"])
        try:
            return gate_for([path for path in paths if os.path.isdir(path)])
        except UserError as mistake:
            raise Denied(deny("roots", "the client's roots cannot be granted", mistake.message)) from None

    use_roots = trust_roots and not directories and not policy_file
    serve("filesystem", lambda: gate_for(directories), for_roots if use_roots else None)


def git(repository: str | None, verbose: int, policy_file: str | None) -> None:
    diagnostics.start(verbose=verbose > 0)
    folders = []
    if repository or not policy_file:
        with as_user_errors():
            named = scalars.path(repository or ".", os.getcwd())
        top = top_of(named) or top_of(os.path.realpath(named))
        if repository and not (top and os.path.isdir(named)):
            raise UserError(printable(f"{named} is not in a git work tree."))
        folders = [top] if top else []
    with as_user_errors():
        serve("git", lambda: build_gate(_policy_for(folders, policy_file), ["git"]))


def postgres(url: str | None, allow_privileged_role: bool, policy_file: str | None) -> None:
    diagnostics.start()
    if policy_file and (url or allow_privileged_role):
        raise UserError("With a policy, the URL and allow_privileged_role go under postgres.databases in it.")
    url = url or os.environ.get("DATABASE_URL")
    databases = {"default": Database(url, allow_privileged_role=allow_privileged_role)} if url else {}
    arguments = Document(1, postgres=Postgres(databases))
    serve("postgres", lambda: build_gate(load_policy(policy_file, arguments), ["postgres"]))


def _load_required_policy(policy_file: str | None, *, shared: bool = False) -> Policy:
    if not policy_file:
        raise UserError("This needs --policy FILE or STOCKADE_POLICY. `stockade policy init` writes one.")
    with as_user_errors():
        return load(policy_file, installation(), shared=shared)


def command(policy_file: str | None) -> None:
    diagnostics.start()
    serve("command", lambda: build_gate(_load_required_policy(policy_file), ["command"]))


def serve_all(http: str | None, policy_file: str | None) -> None:
    diagnostics.start()

    def policy() -> Policy:
        loaded = _load_required_policy(policy_file, shared=bool(http))
        if not enabled_servers(loaded):
            raise UserError("The policy turns no server on. Add a section, such as `filesystem: {}`.")
        return loaded

    def gate() -> Gate:
        loaded = policy()
        return build_gate(loaded, enabled_servers(loaded))

    with as_user_errors():
        if http:
            with collector_off():
                from stockade.protocol.http.listen import serve_http

            serve_http(http, policy)
        else:
            serve("serve", gate)
