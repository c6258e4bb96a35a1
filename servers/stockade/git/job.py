"""What the monitor and a git worker tell each other."""

from msgspec import Struct

from stockade.calls.tool import Approval
from stockade.git.hooks.found import FoundHooks
from stockade.guards.facts import Facts
from stockade.guards.git_config import Settings
from stockade.guards.setup import GuardSetup
from stockade.history.steps import HistorySetup, Layer
from stockade_policy.model import Limits

MAX_SIGNED = 512 << 10  # bytes of a commit or a tag

SCRATCH = "scratch"  # in a layer's folder, for the worker that runs git
NEW_OBJECTS = "objects"  # in the scratch folder: the store that git writes, with the real one as its alternate


class Setup(Struct, frozen=True):
    guards: GuardSetup
    history: HistorySetup
    limits: Limits
    filters: tuple[str, ...]
    external_git_dirs: dict[str, str]
    personal: bytes  # packed
    protected_branches: tuple[str, ...] = ()
    usable: tuple[str, ...] = ()  # the tools that a reply may advise


class Layout(Struct, frozen=True):
    """Real paths, all of which the policy allows."""

    top: str  # of the work tree
    git_dir: str
    common_dir: str  # differs from `git_dir` in a linked work tree
    alternates: tuple[str, ...] = ()


class Config(Struct, frozen=True):
    """The part of the person's and the repository's configuration that git may see."""

    settings: Settings = ()
    files: dict[str, bytes] = {}  # the person's ignore and attribute files, by the key that names each
    filters: tuple[str, ...] = ()  # those that may run
    unlisted_filters: tuple[str, ...] = ()  # defined, but not in the policy
    notice: str = ""
    cannot_sign: str = ""  # why, if commits must be signed and cannot be
    promisors: tuple[str, ...] = ()  # the remotes that have what a partial clone lacks


class Signing(Struct, frozen=True):
    switches: tuple[str, ...]  # those that are on, such as commit.gpgsign
    format: str
    key: str  # as `user.signingkey` has it, but the path of an SSH key is absolute
    public_key: str = ""  # the SSH key, if it is spelt out or the grants hold it
    ignored: str = ""  # a setting with which the repository names a signing program


class Located(Struct, frozen=True):
    """A repository, as a worker that only reads has found it."""

    layout: Layout
    folder: str  # `repo_path`, where relative paths start
    config: Config
    facts: Facts
    conditions: tuple[str, ...]  # those of the person's that hold here
    remotes: Settings  # what the repository says about remotes, their URLs and their logins
    default_remote: str
    signing: Signing | None
    hooks: FoundHooks


PASS_AGENT_ON = (
    'have the client pass SSH_AUTH_SOCK on (in Codex, env_vars = ["SSH_AUTH_SOCK"] in the entry; '
    'in Gemini CLI, "env": {"SSH_AUTH_SOCK": "$SSH_AUTH_SOCK"})'
)


class RemoteTarget(Struct, frozen=True):
    """The one remote of a network call."""

    name: str
    url: str
    rule: str
    may_force: bool
    options: tuple[str, ...] = ()  # for `git push`
    tracked: bool = False  # its remote-tracking branches come from this very URL
    lfs_url: str = ""  # of its own LFS server; empty for a folder
    lfs_settings: Settings = ()  # those of git's configuration that name another
    notice: str = ""  # from the first half of a pull, for the second
    has_agent: bool = False


class LayerUse(Struct, frozen=True):
    scratch: str
    has_work_tree: bool  # otherwise that is read-only
    is_copy: bool  # the worker makes a copy in `scratch`, since no overlay is mounted


class GitLanding(Struct, frozen=True):
    layer: Layer
    located: Located
    approval: Approval
    dry_run: bool


class Job(Struct, frozen=True):
    located: bytes = b""  # packed; without it, the worker finds the repository by itself
    approval: Approval = Approval()
    env: dict[str, str] = {}
    secret_settings: Settings = ()  # passed in the environment, so never written to a disk
    remote: RemoteTarget | None = None
    reaches_remote: bool = False
    trusted_remotes: tuple[str, ...] = ()  # the model cannot have changed their protected branches
    signs: bool = False  # the monitor answers requests for signatures
    edited_message: str = ""  # what a commit-msg hook has made of the commit's message
    checked_commit: str = ""  # the only one that a push may send, since the pre-push hook was given it
    layer: LayerUse | None = None  # of a change
    dry_run: bool = False  # it is judged, but nothing is signed, stored or landed
