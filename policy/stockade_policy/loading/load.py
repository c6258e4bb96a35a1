"""From a file, or from command-line arguments, to the one frozen `Policy`."""

import getpass
import hashlib
import operator
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from stockade_policy.ceiling import location as ceiling
from stockade_policy.credentials import holds_credential
from stockade_policy.files import Denial
from stockade_policy.loading import checks, groups, users
from stockade_policy.loading.grants import GroupFolders, build_files, with_real_remotes
from stockade_policy.loading.programs import check_hooks, check_programs
from stockade_policy.loading.reader import Reader
from stockade_policy.loading.servers import build_server
from stockade_policy.model import Document, FilesSection, Group, Server
from stockade_policy.paths import upwards, within
from stockade_policy.patterns import Pattern, Patterns, literal
from stockade_policy.policy import Policy
from stockade_policy.scalars import BadValue

KEYS_FILE = "idempotency.sqlite"  # beside the audit log
STATE_FOLDERS = ("locks", "programs", "quarantine", "history", "questions")
OWN_SECRETS = "Stockade's own secrets"


class Installation(msgspec.Struct, frozen=True):
    """What the policy needs to know about the program that enforces it."""

    paths: tuple[str, ...] = ()
    tools: frozenset[str] = frozenset()
    same_database: Callable[[str, str], bool] = operator.eq  # given the ceiling's URL and a policy's
    ceiling_on_trial: str | None = None  # in place of the machine's, for `policy check`


def local_user() -> str:
    with suppress(KeyError, OSError):
        return getpass.getuser()
    return str(os.getuid())


def load(path: str, installation: Installation, *, shared: bool = False) -> Policy:
    """Load a policy file. A `shared` policy belongs to no user: it is only the starting point for `for_user`."""
    reader = Reader(path, users.NOBODY if shared else users.spelt(local_user()))
    return _build(reader.read(), reader, installation, users.NOBODY if shared else None)


def _sections_with_grants(document: Document) -> list[FilesSection | Server]:
    return [document.files, *document.servers.values(), *(group.files for group in document.http.groups.values())]


def write_grants(document: Document) -> list[str]:
    return [os.path.realpath(path) for each in _sections_with_grants(document) for path in each.write if path]


def written_by_programs(state_folder: str) -> list[str]:
    """Stockade's own folders that hold what the model wrote: lasting homes, kept stores, layers and the history.

    The usual places count too, since another server may have been started without this one's variables.
    """
    caches = (os.environ.get("XDG_CACHE_HOME") or "~/.cache", "~/.cache")
    folders = [os.path.join(cache, "stockade", "homes") for cache in caches]
    for state in (state_folder, "~/.local/state/stockade"):
        folders += [os.path.join(state, name) for name in STATE_FOLDERS]
    return list(dict.fromkeys(os.path.realpath(os.path.expanduser(folder)) for folder in folders))


def _granted_folders(document: Document) -> list[str]:
    return [path for each in _sections_with_grants(document) for path in (*each.write, *each.read)]


def for_user(shared: Policy, name: str, installation: Installation, claimed: Collection[str] = ()) -> Policy:
    """Build one HTTP user's policy, and create their own write folders.

    `claimed` are the groups that their token puts them in.
    """
    reader = Reader(shared.sources[0], users.spelt(name), shared.texts)
    reader.only_user = name
    document = users.with_own_logins(reader.read(), name, reader)
    pairs = list(zip(_granted_folders(document), _granted_folders(shared.document), strict=True))
    own = groups.groups_of(document, name, claimed)
    document = groups.with_groups(document, name, own, reader)
    written = [*document.files.write, *(path for server in document.servers.values() for path in server.write)]
    shared_paths = [*(common for _, common in pairs), *shared.sources, shared.audit_path]
    for path, shared_path in pairs:
        if path == shared_path:  # it has no ${user} in it
            continue
        if any(within(other, path) for other in shared_paths):
            raise BadValue(
                "this user's folder would hold a shared one, or other users'",
                "Keep users' folders in a folder of their own.",
            )
        if path in written:
            os.makedirs(path, 0o700, exist_ok=True)
    policy = _build(document, reader, installation, users.spelt(name), own.values())
    return replace(policy, user=name, groups=tuple(own))


def from_arguments(document: Document, installation: Installation) -> Policy:
    return _build(document, Reader("the command line"), installation)


def pins_path(source: str) -> str:
    return f"{os.path.splitext(source)[0]}.pins.json"


def config_folder() -> str:
    return os.path.join(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "stockade")


def _state_folder_and_log(audit_path: str | None) -> tuple[str, str]:
    """Return Stockade's state folder, which all of a user's servers share, and the path of the audit log."""
    state = os.environ.get("XDG_STATE_HOME", "")
    if not os.path.isabs(state):
        state = os.path.expanduser("~/.local/state")
    folder = os.path.realpath(os.path.join(state, "stockade"))
    nearest = next(path for path in upwards(folder) if os.path.exists(path))
    if audit_path and not os.access(nearest, os.W_OK):  # a service's account may have no home
        return os.path.realpath(os.path.dirname(audit_path)), audit_path
    return folder, audit_path or os.path.join(state, "stockade", "audit.jsonl")


def usual_state_folder() -> str:
    return _state_folder_and_log(None)[0]


def _own_secrets(document: Document, reader: Reader, state_folder: str, audit_path: str) -> Denial:
    """Return the denial that hides Stockade's state, its TLS key and each policy file that holds a credential."""
    secrets = [os.path.join(os.path.dirname(audit_path), KEYS_FILE + ending) for ending in ("", "-wal", "-shm")]
    secrets += [os.path.join(state_folder, name) for name in STATE_FOLDERS]
    secrets += [source for source, data in reader.files.items() if holds_credential(data)]
    if document.http.tls:
        secrets.append(document.http.tls.key)
    spellings = sorted({*secrets, *map(os.path.realpath, secrets)})
    return Denial("builtin.hide", "hidden", Patterns(tuple(literal(path, OWN_SECRETS) for path in spellings)))


def _build(
    document: Document,
    reader: Reader,
    installation: Installation,
    user: str | None = None,
    own_groups: Iterable[Group] = (),
) -> Policy:
    """Check the document, apply the ceiling and build the policy.

    `user` is an HTTP user's name, as it is spelt in a path.
    """
    trial = installation.ceiling_on_trial
    bounds = None
    if trial or ceiling.exists(ceiling.PATH):
        from stockade_policy.ceiling.applying import Bounds  # most machines have no ceiling

        bounds = Bounds(trial or ceiling.PATH, user, installation.tools, on_trial=bool(trial))
    warnings = [f"{key} is out of service: {problem}" for key, problem in reader.out_of_service.items()]
    reader.write_grants = write_grants(document)
    reader.writable = [*reader.write_grants, *written_by_programs(_state_folder_and_log(document.audit.path)[0])]
    checks.check(document, installation.tools, reader, warnings)
    document = with_real_remotes(document, reader)
    if bounds:
        document = bounds.apply(document, reader, installation.same_database)
    state_folder, audit_path = _state_folder_and_log(document.audit.path)
    if bounds:
        bounds.check_log(audit_path, reader)
    never = _never_writable(
        tuple(reader.files), bounds.sources if bounds else (ceiling.PATH,), audit_path, installation
    )
    of_groups = GroupFolders(
        groups.folders_of(own_groups), groups.folders_of(document.http.groups.values() if user else ())
    )
    files = build_files(document.files, never, reader, warnings, of_groups=of_groups)
    if bounds:
        files = bounds.narrow(files)
    check_programs(document.command.programs if document.command else {}, files, reader, warnings)
    if document.git:
        check_hooks(document.git.hooks, files, reader)
    if not document.sandbox:
        warnings.append("The sandbox is off (sandbox: false). Only the policy check confines the servers.")
    for grant in files.grants:
        if found := files.denial_for(grant.path, "write" if grant.write else "read", is_dir=True):
            denial, rule = found
            warnings.append(f"All of {grant.path} is {denial.kind} (rule: {rule}).")
    files = replace(files, denials=(_own_secrets(document, reader, state_folder, audit_path), *files.denials))
    server_files, lone_files = {}, {}
    for name, server in document.servers.items():
        if f"servers.{name}" not in reader.out_of_service:
            server_files[name], lone_files[name] = build_server(name, server, document.files, files, reader, warnings)
            if bounds:
                server_files[name] = bounds.narrow(server_files[name])
    digest = hashlib.sha256(b"".join(reader.files.values()) or repr(document.files).encode()).hexdigest()
    return Policy(
        document,
        files,
        reader.files,
        digest,
        audit_path,
        tuple(warnings),
        reader.out_of_service,
        writable=tuple(reader.writable),
        state_folder=state_folder,
        server_files=server_files,
        server_lone_files=lone_files,
        sets_output_chars=reader.has(("limits", "output_chars")),
        ceiling=bounds.remains() if bounds else None,
    )


def _never_writable(
    sources: tuple[str, ...], ceilings: Collection[str], audit_path: str, installation: Installation
) -> Iterator[Pattern]:
    """Yield patterns for what no policy can make writable, such as the log, Stockade's code and the policy itself."""
    rotated = r"(?:\.\d+(?:-\w+)?(?:\.\w+)*)?"  # a number, a time, and any endings such as `.gz.tmp`
    guarded = [(audit_path, "the audit log", rotated)]
    guarded += [(path, "the ceiling", "") for path in ceilings]
    guarded += [(path, "Stockade's installation", "") for path in installation.paths]
    guarded += [(source, "the policy", "") for source in sources] + [(config_folder(), "~/.config/stockade", "")]
    guarded += [(pins_path(source), "its pins", "") for source in sources]
    for path, label, suffix in guarded:
        folder, name = os.path.split(path)
        for spelling in dict.fromkeys((path, os.path.join(os.path.realpath(folder), name), os.path.realpath(path))):
            yield literal(spelling, label, suffix)
