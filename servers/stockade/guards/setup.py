"""What a worker needs in order to tell which paths are guarded."""

from msgspec import Struct

from stockade_policy.files import Files


class GuardSetup(Struct, frozen=True):
    files: Files
    host_facts: bytes  # packed
    git: str  # empty if it is not installed
    programs_folder: str  # with the records of programs that write in place
