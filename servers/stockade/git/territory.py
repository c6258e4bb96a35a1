"""Where the parts of a repository may lie. This does no I/O, so the monitor can use it to check a worker's findings."""

from collections.abc import Mapping

from stockade.calls.tool import Denied
from stockade_policy.decision import deny
from stockade_policy.files import Access, Files, decide_path
from stockade_policy.paths import within

_ADVICE = "If it belongs to this repository, the user can add it to `files` in a policy."


class Territory:
    """The grants, plus the external git directories of grants that are linked work trees or submodules."""

    def __init__(self, files: Files, external_git_dirs: Mapping[str, str]) -> None:
        """`external_git_dirs` maps each such directory to its grant, whose rights it shares."""
        self.files = files
        self.external_git_dirs = external_git_dirs

    def allows(self, path: str, access: Access) -> bool:
        """Return whether `decide_path` allows the access, giving `.git` the rights of the folder that holds it."""
        owner = next((grant for folder, grant in self.external_git_dirs.items() if within(path, folder)), None)
        judged_as = owner or (path + "/").partition("/.git/")[0] or "/"
        return not decide_path(self.files, judged_as, access, is_dir=True).denied

    def require(self, path: str, access: Access, what: str) -> None:
        if not self.allows(path, access):
            where = "the allowed directories" if access == "read" else "what may be written"
            raise Denied(deny(f"files.{access}", f"the repository's {what} leads outside {where}", _ADVICE))
