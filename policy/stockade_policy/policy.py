"""A policy, once it is loaded."""

import msgspec

from stockade_policy.files import Files, Grant
from stockade_policy.model import Document, FilesSection, Git, History, Program


class CeilingRules(msgspec.Struct, frozen=True):
    """The parts of the ceiling that are still needed after it has been applied to the policy."""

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
    out_of_service: dict[str, str] = {}  # each key that is unusable, as when its variable is unset, with the reason
    # Wherever the model can write: every write grant, also those of third-party servers and those narrowed away, and
    # then the folders in which Stockade keeps lasting homes and stores.
    writable: tuple[str, ...] = ()
    state_folder: str = ""  # the locks, the quarantine and the like
    user: str | None = None  # of an HTTP server
    groups: tuple[str, ...] = ()  # those that the user is in
    server_files: dict[str, Files] = {}  # of each third-party server that is in service
    server_lone_files: dict[str, dict[str, Grant]] = {}  # by server, and then by the path that the policy gives
    sets_output_chars: bool = False  # otherwise the size of a reply follows the client
    ceiling: CeilingRules | None = None

    @property
    def git(self) -> Git:
        """The git section, or its defaults if the policy has none, with the ceiling's protected branches added."""
        section = self.document.git or Git()
        branches = (*section.protected_branches, *(self.ceiling.protected_branches if self.ceiling else ()))
        return msgspec.structs.replace(section, protected_branches=tuple(dict.fromkeys(branches)))

    @property
    def history(self) -> History | None:
        section = self.document.history
        if isinstance(section, History):
            return section
        return History() if section else None

    @property
    def sources(self) -> tuple[str, ...]:
        return tuple(self.texts)

    @property
    def source(self) -> str | None:
        return self.sources[0] if self.sources else None
