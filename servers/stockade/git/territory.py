"""Where the parts of a repository may lie. Pure, so that the monitor can check what a worker has found."""

from collections.abc import Mapping

from stockade.calls.tool import Denied
from stockade_policy.decision import deny
from stockade_policy.files import Access, Files, decide_path
from stockade_policy.paths import within

_MEND = "If it belongs to this repository, the user can add it to `files` in a policy."


class Territory:
    """The grants, and the git directories of those that are linked work trees or submodules."""

    def __init__(self, files: Files, external_git_dirs: Mapping[str, str]) -> None:
        """Each external git directory has the rights of the grant that goes with it."""
        self.files = files
        self.external_git_dirs = external_git_dirs

    def holds(self, path: str, access: Access) -> bool:
        """Like `decide_path`, but `.git` has the rights of the folder that holds it."""
        owner = next((grant for folder, grant in self.external_git_dirs.items() if within(path, folder)), None)
        outer = owner or (path + "/").partition("/.git/")[0] or "/"
        return not decide_path(self.files, outer, access, is_dir=True).denied

    def require(self, path: str, access: Access, what: str) -> None:
        if not self.holds(path, access):
            where = "the allowed directories" if access == "read" else "what may be written"
            raise Denied(deny(f"files.{access}", f"the repository's {what} leads outside {where}", _MEND))
