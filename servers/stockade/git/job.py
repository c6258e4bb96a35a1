"""What the front tells a git worker: once at its start, and with each call."""

from msgspec import Struct

from stockade.calls.tool import Approval
from stockade_policy.files import Files
from stockade_policy.model import Limits

Settings = tuple[tuple[str, str], ...]


class Setup(Struct, frozen=True):
    git: str
    files: Files
    limits: Limits
    checked: bool


class Layout(Struct, frozen=True):
    """Real paths, all of which the policy allows."""

    top: str  # of the work tree
    git_dir: str
    common_dir: str  # differs from `git_dir` in a linked work tree
    alternates: tuple[str, ...] = ()


class Config(Struct, frozen=True):
    """The part of the user's and the repository's configuration that git may see."""

    settings: Settings = ()
    files: dict[str, bytes] = {}  # the user's ignore and attribute files, by the key that names each
    filters: tuple[str, ...] = ()  # those that may run
    unlisted_filters: tuple[str, ...] = ()  # defined, but not in the policy
    hook_folders: tuple[str, ...] = ()
    cannot_sign: str = ""  # why, if commits must be signed and cannot be


class RemoteTarget(Struct, frozen=True):
    """The one remote of a network call."""

    name: str
    url: str
    rule: str
    may_force: bool
    options: tuple[str, ...] = ()  # for `git push`


class Job(Struct, frozen=True):
    layout: Layout
    config: Config
    folder: str  # `repo_path`, where relative paths start
    approval: Approval = Approval()
    env: dict[str, str] = {}
    secret_settings: Settings = ()  # passed in the environment, so never written to a disk
    link: RemoteTarget | None = None
