"""The only reader of git's configuration: how git is asked for it, how the answer is parsed, and what a value means.

A caller says how git is run, and decides what to do with the values. Which keys name a program is in `git_inputs.py`,
and which may pass into a sandbox is in `git_settings.py`.
"""

import os
import re
import subprocess
from collections.abc import Awaitable, Callable, Iterable
from functools import lru_cache

Pair = tuple[str, str]  # a key and its value; git gives a key in lower case, except for its subsection
Settings = tuple[Pair, ...]  # in the order in which git reads them
RunGit = Callable[..., str]  # takes git's arguments, and returns what git printed

_LIST_ARGUMENTS = ("config", "--null", "--list")
_ENV_WITHOUT_CONFIG_FILES = {
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_DIR": "/dev/null",
}  # as the whole environment, so there is no HOME
_CONFIG_VARIABLE_PREFIXES = ("GIT_CONFIG_COUNT", "GIT_CONFIG_KEY_", "GIT_CONFIG_VALUE_", "GIT_CONFIG_PARAMETERS")
_FALSE = ("", "false", "no", "off", "0")
_INCLUDE = re.compile(r"include\.path|includeif\.(.+)\.path", re.DOTALL)
_PLAIN_LINE = re.compile(
    rb"""\s*( \[(core|user|(remote|branch)\ "[\w./-]+")\]
    |(repositoryformatversion|filemode|bare|logallrefupdates|name|email|url|fetch|remote|merge)\ =\ [^!\\]* )?""",
    re.VERBOSE,
)


# Where settings come from


def personal_folder() -> str:
    return os.path.join(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "git")


def personal_files(git: str) -> list[str]:
    """Return the system's and the person's configuration files, in the order in which git reads them."""
    paths = []
    if not is_true(os.environ.get("GIT_CONFIG_NOSYSTEM", "")):
        usual = "/usr/local/etc/gitconfig" if git.startswith("/usr/local/") else "/etc/gitconfig"
        paths.append(os.environ.get("GIT_CONFIG_SYSTEM", usual))
    if "GIT_CONFIG_GLOBAL" in os.environ:
        paths.append(os.environ["GIT_CONFIG_GLOBAL"])
    else:
        paths += [os.path.join(personal_folder(), "config"), os.path.expanduser("~/.gitconfig")]
    return [path for path in paths if os.path.isabs(path)]


def as_environment(settings: Iterable[Pair]) -> dict[str, str]:
    """The variables that give git these settings."""
    pairs = list(settings)
    env = {"GIT_CONFIG_COUNT": str(len(pairs))}
    for number, (key, value) in enumerate(pairs):
        env[f"GIT_CONFIG_KEY_{number}"] = key
        env[f"GIT_CONFIG_VALUE_{number}"] = value
    return env


# Asking a git that opens no file, which is safe outside a sandbox


@lru_cache(maxsize=256)
def read_text(git: str, text: bytes) -> tuple[Settings, bool]:
    """Parse configuration text.

    Return its settings, and whether all of it was valid. Includes are listed, and not followed.
    """
    if not git or not text:
        return (), True
    argv = [git, *_LIST_ARGUMENTS, "--no-includes", "--file", "-"]
    done = subprocess.run(argv, input=text, capture_output=True, env=_ENV_WITHOUT_CONFIG_FILES, cwd="/")
    return _parse(os.fsdecode(done.stdout)), done.returncode == 0


def work_trees_named(git: str, read: Callable[[str], bytes]) -> list[str]:
    """Return each `core.worktree` of a git directory. `read` gives the content of a file in it, by its name."""
    names = ("config", "config.worktree")  # `git sparse-checkout` moves the setting to the second
    return [path for name in names for path in get_all(read_text(git, read(name))[0], "core.worktree")]


def read_environment(git: str) -> Settings:
    """What this process's own GIT_CONFIG_* variables set."""
    variables = {name: value for name, value in os.environ.items() if name.startswith(_CONFIG_VARIABLE_PREFIXES)}
    if not git or not variables:
        return ()
    argv = [git, *_LIST_ARGUMENTS, "--no-includes"]
    done = subprocess.run(
        argv, stdin=subprocess.DEVNULL, capture_output=True, env=variables | _ENV_WITHOUT_CONFIG_FILES, cwd="/"
    )
    return _parse(os.fsdecode(done.stdout))


# Asking the caller's git


def read_file(run: RunGit, path: str) -> Settings:
    """Return the settings in a file. Includes are listed, and not followed."""
    return _parse(run(*_LIST_ARGUMENTS, "--no-includes", "--file", path))


def read_blob(run: RunGit, blob: str) -> Settings:
    """Return the settings in a blob. Includes are listed, and not followed."""
    return _parse(run(*_LIST_ARGUMENTS, "--no-includes", f"--blob={blob}"))


def read_section(run: RunGit, section: str) -> Settings:
    return _parse(run("config", "--null", "--get-regexp", rf"^{section}\."))


async def read_for_url(run: Callable[..., Awaitable[str]], section: str, url: str) -> Settings:
    """Return the settings for a URL: for each name, the best matching `section.URL.name`, as `section.name`."""
    return _parse(await run("config", "--null", "--get-urlmatch", section, url))


def read_with_files(run: RunGit, *, only_global: bool = False) -> list[tuple[str, Pair]]:
    """Return each setting as the file that it is in, and its key and value. Includes are followed."""
    options = ("--global", "--includes") if only_global else ()
    fields = run(*_LIST_ARGUMENTS, "--show-origin", *options).split("\0")[:-1]
    files = (origin.removeprefix("file:") for origin in fields[0::2])
    return list(zip(files, map(_pair, fields[1::2]), strict=True))


def read_path(run: RunGit, key: str) -> tuple[str, bool]:
    """The path with `~` expanded, and whether it is set by the person's or the system's configuration."""
    scope, _, path = run("config", "--show-scope", "--type=path", key).rstrip("\n").partition("\t")
    return path, scope in ("global", "system")


def _parse(listing: str) -> Settings:
    return tuple(map(_pair, listing.split("\0")[:-1]))


def _pair(entry: str) -> Pair:
    key, has_value, value = entry.partition("\n")
    return key, value if has_value else "true"


def is_plain(text: bytes) -> bool:
    """Whether the text has only what `git init` and `git clone` write, and so names no file and no program.

    This spares the watcher a run of git for each repository. Any other text goes to `read_text`.
    """
    return all(map(_PLAIN_LINE.fullmatch, text.splitlines()))


# What settings say


def get_all(settings: Iterable[Pair], key: str) -> list[str]:
    return [value for each, value in settings if each == key]


def find(settings: Iterable[Pair], key: str) -> str | None:
    """The last value, which is the one that counts. None if the key is not set."""
    values = get_all(settings, key)
    return values[-1] if values else None


def get(settings: Iterable[Pair], key: str, default: str = "") -> str:
    value = find(settings, key)
    return default if value is None else value


def boolean(settings: Iterable[Pair], key: str, *, default: bool = False) -> bool:
    value = find(settings, key)
    return default if value is None else is_true(value)


def is_true(value: str) -> bool:
    """Whether a value is true. A word that is not a boolean, such as the `only` of merge.ff, counts as true."""
    return value.lower() not in _FALSE


def by_subsection(settings: Iterable[Pair], section: str, *names: str) -> list[tuple[str, str]]:
    """The subsection and the value of each `section.SUBSECTION.name`. With no `names`, any name will do."""
    found = []
    for key, value in settings:
        first, _, rest = key.partition(".")
        subsection, has_subsection, name = rest.rpartition(".")
        if first == section and has_subsection and (not names or name in names):
            found.append((subsection, value))
    return found


def subsections(settings: Iterable[Pair], section: str, *names: str) -> list[str]:
    """Return the names of those subsections once each, in the order in which they first appear."""
    return list(dict.fromkeys(subsection for subsection, _ in by_subsection(settings, section, *names)))


def include_condition(key: str) -> str | None:
    """The condition of an `includeIf`, which is empty for a plain `include`. None for any other key."""
    found = _INCLUDE.fullmatch(key)
    return (found[1] or "") if found else None
