"""A policy, once it is loaded."""

import msgspec

from stockade_policy.files import Files, Grant
from stockade_policy.model import Document, FilesSection, Git, History, Program


class Above(msgspec.Struct, frozen=True):
    """What is left of the ceiling once the rest is in the policy."""

    sources: tuple[str, ...]
    digest: str
    files: FilesSection
    protected_branches: tuple[str, ...]
    programs: dict[str, Program] | None


class Policy(msgspec.Struct, frozen=True):
    document: Document
    files: Files
    texts: dict[str, bytes]  # the file and those that it extends; none when arguments stand in for one
    digest: str
    audit_path: str
    warnings: tuple[str, ...]
    out_of_service: dict[str, str] = {}  # a key whose variable is unset, and what to say
    # Wherever the model can write: every write grant, also those of third-party servers and those narrowed away, and
    # then the folders in which Stockade keeps lasting homes and stores.
    writable: tuple[str, ...] = ()
    state_folder: str = ""  # the locks, the quarantine and the like
    user: str | None = None  # of an HTTP server
    groups: tuple[str, ...] = ()  # those that the user is in
    server_files: dict[str, Files] = {}  # of each third-party server that is in service
    server_lone_files: dict[str, dict[str, Grant]] = {}  # by server, and then by the path that the policy gives
    sets_output_chars: bool = False  # otherwise the size of a reply follows the client
    ceiling: Above | None = None

    @property
    def git(self) -> Git:
        """Also where the policy has no such section."""
        section = self.document.git or Git()
        branches = (*section.protected_branches, *(self.ceiling.protected_branches if self.ceiling else ()))
        return msgspec.structs.replace(section, protected_branches=tuple(dict.fromkeys(branches)))

    @property
    def history(self) -> History | None:
        section = self.document.history
        return History() if section is True else section or None

    @property
    def sources(self) -> tuple[str, ...]:
        return tuple(self.texts)

    @property
    def source(self) -> str | None:
        return self.sources[0] if self.sources else None
