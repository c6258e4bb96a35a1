"""The keys that a ceiling may have.

Only keys that the ceiling enforces are listed. So a key that is added to the policy's model is refused in a ceiling
until there is code to enforce it.
"""

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import fields

from stockade_policy import model
from stockade_policy.loading.reader import Reader, Where

_SANDBOX_KEYS = "read cache memory env network timeout"
_ENFORCED_KEYS: dict[type, str] = {
    model.Document: "version extends files filesystem git postgres command servers tools limits audit history sandbox",
    model.FilesSection: "read write hide protect except",
    model.Git: "protected_branches filters remotes hooks",
    model.Remote: "url push force token_env username ssh_key",
    model.Hooks: f"{_SANDBOX_KEYS} run path stores scratch",
    model.Postgres: "databases",
    model.Database: "url max_rows timeout tables hide_tables hide_columns row_filters enforce functions "
    "allow_privileged_role verify_tls monitor export queries writes",
    model.Export: "max_rows max_bytes timeout",
    model.NamedQuery: "sql description parameters",
    model.Writes: "url tables max_affected_rows side_effects irreversible",
    model.Command: "programs",
    model.Program: f"{_SANDBOX_KEYS} exact flags options arguments write unprotect path stores reveal shared git "
    "unix_sockets scratch ports",
    model.Matches: "matches",
    model.Server: f"{_SANDBOX_KEYS} command url headers write in_place tools prompts resources prefix read_only "
    "arguments sampling unix_sockets",
    model.Tools: "deny confirm mode",
    model.Limits: "output_chars media_bytes request_bytes calls_per_minute memory processes layer_bytes jobs timeouts "
    "code tool_tokens",
    model.Timeouts: "quick long job",
    model.CodeLimits: "seconds memory calls value_chars",
    model.Audit: "path arguments max_bytes keep keep_for max_total syslog",
    model.History: "keep max_bytes full",
}
_LIFTING_KEYS = ("except", "reveal", "unprotect")
# An empty section limits nothing, although it reads as if it turned something on or off. These are the hints.
_EMPTY_SECTION_HINTS: dict[type, str] = {
    model.FilesSection: "Remove it, or write `write: []` under it to allow no folder.",
    model.Filesystem: "Remove it. To bound the file tools, use `files` or `tools.deny`.",
    model.Git: "Remove it, or write `remotes: []` under it to allow no remote.",
    model.Hooks: "Remove it, or write `run: false` under it to allow no hook.",
    model.Postgres: "Remove it, or write `databases: {}` under it to allow no database.",
    model.Command: "Remove it, or write `programs: {}` under it to allow no program.",
}


def check_keys(document: model.Document, reader: Reader) -> None:
    for section, key, value, where in _written_keys(document, (), reader):
        if key not in _ENFORCED_KEYS.get(section, "").split():
            raise reader.error(where, "a ceiling bounds nothing under this key", "Put it in a policy.")
        if type(value) in _EMPTY_SECTION_HINTS and not any(_written_keys(value, where, reader)):
            raise reader.error(
                where, "a ceiling bounds nothing with an empty section", _EMPTY_SECTION_HINTS[type(value)]
            )
        # A `!` item would limit nothing: a policy could repeat the list without it.
        if key in _LIFTING_KEYS and isinstance(value, tuple) and any(text.strip().startswith("!") for text in value):
            raise reader.error(where, "a ceiling has no rule for `!` here", "List only what a policy may name.")


def _written_keys(value: object, where: Where, reader: Reader) -> Iterator[tuple[type, str, object, Where]]:
    """Each key in the file, with the type of its section, its value and its place."""
    if isinstance(value, Struct):
        for field in fields(value):
            here, inner = (*where, field.encode_name), getattr(value, field.name)
            if reader.has(here):
                yield type(value), field.encode_name, inner, here
                yield from _written_keys(inner, here, reader)
    elif isinstance(value, dict):
        for name, inner in value.items():
            yield from _written_keys(inner, (*where, name), reader)
    elif isinstance(value, tuple):
        for index, inner in enumerate(value):
            yield from _written_keys(inner, (*where, index), reader)
