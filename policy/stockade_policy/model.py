"""Version 1 of the policy file, as types. A key is here only if something enforces it."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

# `form` tells the reader how people spell the value.
Path = Annotated[str, Meta(extra={"form": "path"})]
Size = Annotated[int, Meta(extra={"form": "size"})]
Seconds = Annotated[float, Meta(gt=0, extra={"form": "seconds"})]
Url = Annotated[str, Meta(extra={"form": "url"})]
Count = Annotated[int, Meta(gt=0)]
Address = Annotated[str, Meta(extra={"form": "endpoint"})]
Variable = Annotated[str, Meta(extra={"form": "variable"})]

KB, MB, GB = 1 << 10, 1 << 20, 1 << 30
GIT_VIEWS = ("hidden", "filtered", "read")  # the values of a program's `git`, from the least that it sees to the most


class FilesSection(Struct, frozen=True, rename={"lift": "except"}):
    read: tuple[Path, ...] = ()
    write: tuple[Path, ...] = ()
    hide: tuple[str, ...] = ()
    protect: tuple[str, ...] = ()
    lift: tuple[str, ...] = ()


class Filesystem(Struct, frozen=True):
    pass


class Remote(Struct, frozen=True):
    url: Annotated[str, Meta(extra={"form": "remote"})]
    push: tuple[str, ...] = ()
    force: Literal["never", "confirm"] = "never"
    token_env: str | None = None  # the name of a variable
    username: str | None = None
    ssh_key: Path | None = None


class Hooks(Struct, frozen=True):
    """Besides `run`, these are a `Program`'s keys."""

    run: bool = False
    path: tuple[Variable, ...] = ()
    read: tuple[Path, ...] = ()
    stores: tuple[Path, ...] = ()
    cache: bool = False
    memory: Annotated[Size, Meta(ge=32 * MB)] | None = None
    scratch: Annotated[Size, Meta(ge=MB)] = 512 * MB
    env: dict[str, Variable] = {}
    network: tuple[Address, ...] = ()
    timeout: Seconds | None = None  # of each hook


class Git(Struct, frozen=True):
    protected_branches: tuple[str, ...] = ("main", "master")
    filters: tuple[str, ...] = ()
    remotes: tuple[Remote, ...] = ()
    hooks: Hooks = Hooks()


class NamedQuery(Struct, frozen=True):
    sql: str
    description: str = ""
    parameters: dict[str, Literal["integer", "number", "boolean", "text", "date", "timestamp", "uuid"]] = {}


class Writes(Struct, frozen=True):
    url: Url
    tables: tuple[str, ...] = ()
    max_affected_rows: Count = 50
    side_effects: tuple[str, ...] = ()  # tables whose rows a cascade or a trigger may update or delete
    irreversible: Literal["confirm", "allow"] = "confirm"


class Export(Struct, frozen=True):
    max_rows: Count
    max_bytes: Size = 2 * GB
    timeout: Seconds = 120


class Database(Struct, frozen=True):
    url: Url
    max_rows: Count = 200
    timeout: Seconds = 10
    tables: tuple[str, ...] | None = None  # None: whatever the login may read
    hide_tables: tuple[str, ...] = ()
    hide_columns: tuple[str, ...] = ()
    row_filters: dict[str, str] = {}
    enforce: Literal["database", "statement"] = "database"
    functions: tuple[str, ...] = ()
    allow_privileged_role: bool = False
    verify_tls: bool = False
    monitor: bool = False
    export: Export | None = None
    queries: dict[str, NamedQuery] = {}
    writes: Writes | None = None


class Postgres(Struct, frozen=True):
    databases: dict[str, Database] = {}


class Matches(Struct, frozen=True):
    matches: Annotated[str, Meta(extra={"form": "regex"})]


Words = tuple[str, ...]
WordKind = Literal["text", "integer", "path"] | Words | Matches
Port = Annotated[int, Meta(ge=1024)]


class Examples(Struct, frozen=True):
    allow: tuple[Words, ...] = ()
    deny: tuple[Words, ...] = ()


class Program(Struct, frozen=True):
    exact: tuple[Words, ...] | None = None
    flags: Words = ()
    options: dict[str, WordKind] = {}
    arguments: Literal["any", "text", "integer", "path"] | Words | Matches | None = None
    write: bool | Literal["staged"] = False
    unprotect: tuple[Variable, ...] = ()
    path: tuple[Variable, ...] = ()  # folders or single programs; a relative folder starts at the program's grant
    read: tuple[Path, ...] = ()
    stores: tuple[Path, ...] = ()
    reveal: tuple[Variable, ...] = ()
    shared: tuple[Variable, ...] = ()  # existing files that it changes in place, beside other processes
    git: Literal["hidden", "filtered", "read"] = "hidden"
    cache: bool = False
    unix_sockets: bool = False
    memory: Annotated[Size, Meta(ge=32 * MB)] | None = None
    scratch: Annotated[Size, Meta(ge=MB)] = 512 * MB
    env: dict[str, Variable] = {}
    network: tuple[Address, ...] = ()
    ports: tuple[Port, ...] = ()
    timeout: Seconds | None = None
    examples: Examples = Examples()


class Command(Struct, frozen=True):
    programs: dict[str, Program] = {}


class Server(Struct, frozen=True):
    command: tuple[Variable, ...] = ()
    url: str | None = None  # of a remote server, in place of `command`
    headers: dict[str, str] = {}
    read: tuple[Path, ...] = ()
    write: tuple[Path, ...] = ()
    in_place: bool = False  # its folders are written directly, and not through a layer
    network: tuple[Address, ...] = ()
    env: dict[str, Variable] = {}
    tools: Words = ()
    prompts: Words = ("*",)
    resources: Words = ("*",)
    prefix: str | None = None  # None: the server's name and an underscore
    read_only: Words = ()
    arguments: dict[str, dict[str, WordKind]] = {}  # by tool, and then by argument
    sampling: Literal["deny", "confirm"] = "deny"
    cache: bool = False
    unix_sockets: bool = False
    memory: Annotated[Size, Meta(ge=32 * MB)] | None = None
    timeout: Seconds | None = None


class Tools(Struct, frozen=True):
    deny: tuple[str, ...] = ()
    confirm: tuple[str, ...] = ()
    mode: Literal["direct", "search", "code"] = "direct"


class CodeLimits(Struct, frozen=True):
    seconds: Seconds = 30  # of computing
    memory: Annotated[Size, Meta(ge=MB)] = 256 * MB
    calls: Count = 200
    value_chars: Count = 4_000_000


class Timeouts(Struct, frozen=True):
    quick: Seconds = 10
    long: Seconds = 120
    job: Seconds = 2 * 3600


class Limits(Struct, frozen=True):
    output_chars: Annotated[int, Meta(ge=100)] = 60_000
    media_bytes: Size = 3 * MB
    request_bytes: Annotated[Size, Meta(ge=KB)] = 16 * MB
    calls_per_minute: Count = 6000
    memory: Annotated[Size, Meta(ge=32 * MB)] = GB
    processes: Annotated[int, Meta(ge=8)] = 512
    layer_bytes: Size = 8 * GB
    jobs: Count = 8
    timeouts: Timeouts = Timeouts()
    code: CodeLimits = CodeLimits()
    tool_tokens: Count | None = None


class Audit(Struct, frozen=True):
    path: Path | None = None
    arguments: Literal["short", "none"] = "short"
    max_bytes: Size = 50 * MB
    keep: Count = 5
    keep_for: Seconds = 30 * 24 * 3600
    max_total: Size = 2 * GB  # of the rotated files, as they are on the disk
    syslog: bool = False


class History(Struct, frozen=True):
    keep: Seconds = 7 * 24 * 3600
    max_bytes: Size = 2 * GB
    full: Literal["drop", "confirm"] = "confirm"


class User(Struct, frozen=True):
    token_sha256: str | None = None
    databases: dict[str, Url] = {}  # in place of each named database's `url`
    writers: dict[str, Url] = {}  # and of its `writes.url`
    tools: tuple[str, ...] | None = None  # None: all that the policy allows, unless a group lists any


class Credentials(Struct, frozen=True):
    env: dict[str, Variable] = {}
    headers: dict[str, str] = {}


EVERYONE = "*"  # under a group's `users`


class Group(Struct, frozen=True):
    users: Words = ()
    claim: dict[str, Words] = {}  # a token is a member's if each of these claims has one of its values
    files: FilesSection = FilesSection()
    tools: Words | None = None
    servers: dict[str, Credentials] = {}


class OAuth(Struct, frozen=True):
    issuer: str
    audience: str
    jwks_uri: str | None = None  # None: ask the issuer
    claim: str = "sub"
    scopes: Words = ()  # for clients to ask the issuer for


class Tls(Struct, frozen=True):
    certificate: Path
    key: Path


class Http(Struct, frozen=True):
    users: dict[str, User] = {}
    groups: dict[str, Group] = {}
    state: str | None = None  # the URL of the PostgreSQL database that replicas share
    oauth: OAuth | None = None
    hosts: tuple[str, ...] = ()
    origins: tuple[str, ...] = ()
    tls: Tls | None = None
    idle: Seconds = 300


class Test(Struct, frozen=True):
    tool: str
    expect: Literal["allow", "confirm", "deny"]
    arguments: dict[str, Any] = {}


class Document(Struct, frozen=True):
    """The file as it was written, with variables expanded and paths made absolute."""

    version: Literal[1]
    files: FilesSection = FilesSection()
    filesystem: Filesystem | None = None
    git: Git | None = None
    postgres: Postgres | None = None
    command: Command | None = None
    servers: dict[str, Server] = {}
    tools: Tools = Tools()
    limits: Limits = Limits()
    audit: Audit = Audit()
    history: History | bool = True
    http: Http = Http()
    sandbox: bool = True
    extends: tuple[Path, ...] = ()
    tests: tuple[Test, ...] = ()
