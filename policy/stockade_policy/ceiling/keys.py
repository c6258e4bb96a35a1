"""The keys that a ceiling may have. Each is a bound, so a key that is new to the policy is refused until it is one."""

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import fields

from stockade_policy import model
from stockade_policy.loading.reader import Reader, Where

_OF_A_SANDBOX = "read cache memory env network timeout"
_BOUNDS: dict[type, str] = {
    model.Document: "version extends files filesystem git postgres command servers tools limits audit history sandbox",
    model.FilesSection: "read write hide protect except",
    model.Git: "protected_branches filters remotes hooks",
    model.Remote: "url push force token_env username ssh_key",
    model.Hooks: f"{_OF_A_SANDBOX} run path stores scratch",
    model.Postgres: "databases",
    model.Database: "url max_rows timeout tables hide_tables hide_columns row_filters enforce functions "
    "allow_privileged_role verify_tls monitor export queries writes",
    model.Export: "max_rows max_bytes timeout",
    model.NamedQuery: "sql description parameters",
    model.Writes: "url tables max_affected_rows side_effects irreversible",
    model.Command: "programs",
    model.Program: f"{_OF_A_SANDBOX} exact flags options arguments write unprotect path stores reveal shared git "
    "unix_sockets scratch ports",
    model.Matches: "matches",
    model.Server: f"{_OF_A_SANDBOX} command url headers write in_place tools prompts resources prefix read_only "
    "arguments sampling unix_sockets",
    model.Tools: "deny confirm mode",
    model.Limits: "output_chars media_bytes request_bytes calls_per_minute memory processes layer_bytes jobs timeouts "
    "code tool_tokens",
    model.Timeouts: "quick long job",
    model.CodeLimits: "seconds memory calls value_chars",
    model.Audit: "path arguments max_bytes keep keep_for max_total syslog",
    model.History: "keep max_bytes full",
}
_LIFTING = ("except", "reveal", "unprotect")
# Left empty, these read as if they turned something on or off.
_EMPTY_SECTIONS: dict[type, str] = {
    model.FilesSection: "Remove it, or write `write: []` under it to allow no folder.",
    model.Filesystem: "Remove it. To bound the file tools, use `files` or `tools.deny`.",
    model.Git: "Remove it, or write `remotes: []` under it to allow no remote.",
    model.Hooks: "Remove it, or write `run: false` under it to allow no hook.",
    model.Postgres: "Remove it, or write `databases: {}` under it to allow no database.",
    model.Command: "Remove it, or write `programs: {}` under it to allow no program.",
}


def check_keys(document: model.Document, reader: Reader) -> None:
    for section, key, value, where in _written(document, (), reader):
        if key not in _BOUNDS.get(section, "").split():
            raise reader.error(where, "a ceiling bounds nothing under this key", "Put it in a policy.")
        if type(value) in _EMPTY_SECTIONS and not any(_written(value, where, reader)):
            raise reader.error(where, "a ceiling bounds nothing with an empty section", _EMPTY_SECTIONS[type(value)])
        # A policy could repeat the list without that item.
        if key in _LIFTING and isinstance(value, tuple) and any(text.strip().startswith("!") for text in value):
            raise reader.error(where, "a ceiling has no rule for `!` here", "List only what a policy may name.")


def _written(value: object, where: Where, reader: Reader) -> Iterator[tuple[type, str, object, Where]]:
    """Each key in the file, with the type of its section, its value and its place."""
    if isinstance(value, Struct):
        for field in fields(value):
            here, inner = (*where, field.encode_name), getattr(value, field.name)
            if reader.has(here):
                yield type(value), field.encode_name, inner, here
                yield from _written(inner, here, reader)
    elif isinstance(value, dict | tuple):
        for name, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _written(inner, (*where, name), reader)
