"""What the monitor and a git worker tell each other."""

from msgspec import Struct

from stockade.calls.tool import Approval
from stockade.git.hooks.found import FoundHooks
from stockade.guards.facts import Facts
from stockade.guards.git_config import Settings
from stockade.guards.setup import GuardSetup
from stockade.history.steps import HistorySetup, Layer
from stockade_policy.model import Limits

MAX_SIGNED_BYTES = 512 << 10  # the size in bytes of the largest commit or tag that is signed

SCRATCH = "scratch"  # a subfolder of the layer's folder, for the worker that runs git
# A subfolder of the scratch folder. Git writes new objects there, and reads the real store as an alternate.
NEW_OBJECTS = "objects"


class Setup(Struct, frozen=True):
    guards: GuardSetup
    history: HistorySetup
    limits: Limits
    filters: tuple[str, ...]
    external_git_dirs: dict[str, str]
    personal: bytes  # a packed `Personal`: the person's own git configuration
    protected_branches: tuple[str, ...] = ()
    usable: tuple[str, ...] = ()  # the tools that a reply may advise
    has_private_tmp: bool = False  # whether the worker has a /tmp that nobody else can write, and that ends with it


class Layout(Struct, frozen=True):
    """Where a repository's parts lie. All are real paths that the policy allows."""

    top: str  # the work tree's top folder
    git_dir: str
    common_dir: str  # differs from `git_dir` in a linked work tree
    alternates: tuple[str, ...] = ()


class Config(Struct, frozen=True):
    """The part of the person's and the repository's configuration that git may see."""

    settings: Settings = ()
    files: dict[str, bytes] = {}  # the person's ignore and attribute files, by the key that names each
    filters: tuple[str, ...] = ()  # the filters that may run
    unlisted_filters: tuple[str, ...] = ()  # defined, but not in the policy
    notice: str = ""
    cannot_sign: str = ""  # if commits must be signed but cannot be, the reason
    promisors: tuple[str, ...] = ()  # the remotes that have what a partial clone lacks


class Signing(Struct, frozen=True):
    switches: tuple[str, ...]  # the signing settings that are on, such as commit.gpgsign
    format: str
    key: str  # the value of `user.signingkey`; the path of an SSH key is made absolute
    public_key: str = ""  # the SSH public key, if the setting spells it out or its file is in the grants
    ignored: str = ""  # a setting that names a signing program, and is ignored because the model could have written it


class Located(Struct, frozen=True):
    """A repository, as found by a read-only worker."""

    layout: Layout
    folder: str  # `repo_path`, where relative paths start
    config: Config
    facts: Facts
    conditions: tuple[str, ...]  # the person's `includeIf` conditions that hold in this repository
    remotes: Settings  # what the repository says about remotes, their URLs and their logins
    default_remote: str
    signing: Signing | None
    hooks: FoundHooks


PASS_AGENT_ADVICE = (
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
    tracked: bool = False  # whether the remote-tracking branches are fetched from this same URL
    lfs_url: str = ""  # the remote's default LFS server; empty if the remote is a folder
    lfs_settings: Settings = ()  # the git settings that name a different LFS server
    notice: str = ""  # the notice of a pull's fetch, kept for the pull's final reply
    has_agent: bool = False


class LayerUse(Struct, frozen=True):
    scratch: str
    has_work_tree: bool  # whether the layer covers the work tree, which is otherwise read-only
    is_copy: bool  # the worker makes a copy in `scratch`, since no overlay is mounted


class GitLanding(Struct, frozen=True):
    layer: Layer
    located: Located
    approval: Approval
    dry_run: bool


class Job(Struct, frozen=True):
    located: bytes = b""  # a packed `Located`; if empty, the worker finds the repository itself
    approval: Approval = Approval()
    env: dict[str, str] = {}
    secret_settings: Settings = ()  # passed in the environment, so never written to a disk
    remote: RemoteTarget | None = None
    reaches_remote: bool = False
    trusted_remotes: tuple[str, ...] = ()  # remotes whose protected branches the model cannot have changed
    signs: bool = False  # whether the monitor accepts `Sign` requests
    edited_message: str = ""  # the commit's message, if a commit-msg hook changed it
    checked_commit: str = ""  # the commit that the pre-push hook checked; the push may send no other
    layer: LayerUse | None = None  # set for a change
    dry_run: bool = False  # judge the change, but sign, store and land nothing
