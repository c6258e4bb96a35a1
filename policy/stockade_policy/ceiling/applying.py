"""The steps that bring a policy under the ceiling."""

import hashlib
from collections.abc import Callable

from stockade_policy.ceiling import reading
from stockade_policy.ceiling.databases import Databases
from stockade_policy.ceiling.files import CeilingFiles
from stockade_policy.ceiling.programs import Programs, programs_of
from stockade_policy.ceiling.settings import Settings
from stockade_policy.files import Files
from stockade_policy.loading.grants import with_real_remotes
from stockade_policy.loading.reader import Reader
from stockade_policy.model import Document
from stockade_policy.policy import CeilingRules


class Bounds:
    def __init__(self, path: str, user: str | None, tools: frozenset[str], *, on_trial: bool) -> None:
        self._ceiling = reading.read(path, user, tools, on_trial=on_trial)
        self._files = CeilingFiles(self._ceiling)
        self.sources = tuple(self._ceiling.reader.files)

    def apply(self, document: Document, reader: Reader, same_database: Callable[[str, str], bool]) -> Document:
        """Raises if the policy goes beyond the ceiling. Where only a default does, the ceiling's value is used."""
        self._files.check(document, reader)
        ceiling = self._ceiling._replace(document=with_real_remotes(self._ceiling.document, self._ceiling.reader))
        for part in (Settings(ceiling, reader), Programs(ceiling, reader), Databases(ceiling, reader, same_database)):
            document = part.apply(document)
        return document

    def check_log(self, audit_path: str, reader: Reader) -> None:
        Settings(self._ceiling, reader).check_log(audit_path)

    def narrow(self, files: Files) -> Files:
        return self._files.apply(files)

    def remains(self) -> CeilingRules:
        """Return the parts of the ceiling that the loaded policy keeps."""
        document = self._ceiling.document
        branches = document.git.protected_branches if document.git else ()
        digest = hashlib.sha256(b"".join(self._ceiling.reader.files.values())).hexdigest()
        return CeilingRules(self.sources, digest, document.files, branches, programs_of(self._ceiling))
