"""The shape of `ecosystems.yaml` and `toolchains.yaml`.

A *template* is text in which `~/` is the person's home, and `$NAME` is one of the entry's `places` or else a variable.
One that names something unset is left out. A *source* is a template, or `FILE#KEY.KEY` for the values in a file.
"""

from functools import cache
from importlib.resources import files
from typing import Any

import msgspec
import yaml

Texts = tuple[str, ...]

DEFAULT_MEMORY = "4GB"

_LOADER = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader


class Entry(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Registry(Entry, frozen=True):
    sources: Texts  # in the tool's own order of precedence
    default: Texts = ()
    every: bool = False  # whether the sources add up; otherwise the first one wins
    variables: Texts = ()  # how to tell the tool; `$key` is the last key of the source
    separator: str = " "  # between several URLs in one variable


class Tool(Entry, frozen=True):
    package: str = ""  # if it is not named after the program
    signs: Texts = ()  # files that show that the project uses it
    uses: Texts = ()


class Ecosystem(Entry, frozen=True):
    language: str  # a project gets one ecosystem for each language
    signs: Texts  # files, or sources that have a value
    programs: Texts
    named_by: Texts = ()  # sources that name the ecosystem outright, which beats any sign
    wrapper: str = ""  # a script at the top of the project that stands in for the program
    uses: Texts = ()  # what the programs start: names, or templates of a path
    bins: Texts = ()  # the project's own folders of programs; the first is the one that an install makes
    inside: bool = False  # whether the programs themselves live in `bins`
    tools: dict[str, Tool] = {}  # allowed if the project has installed or declared them
    declared: Texts = ()  # sources that name the project's dependencies and tools
    members: Texts = ()  # sources of the workspace's globs
    scripts: Texts = ()  # sources of shell text, in the project and its members
    recipes: Texts = ()  # globs of files of shell text
    places: dict[str, Texts] = {}  # the first source wins; one with a `*` or a last `/` only if it exists
    # The project may name a place only as a version, such as v10, in one of these. A bare name lies above the project.
    versions_in: dict[str, Texts] = {}
    read: Texts = ()
    settings: Texts = ()  # the person's files, which are read only if they hold no credential
    stores: Texts = ()
    env: dict[str, str] = {}
    memory: str = DEFAULT_MEMORY
    versions_from_git: Texts = ()  # dependencies that read the history
    protect: Texts = ()  # written by the install commands alone
    install: Texts = ()  # with none, the programs themselves fetch
    install_env: dict[str, str] = {}
    offline: dict[str, str] = {}
    online: dict[str, str] = {}
    registries: tuple[Registry, ...] = ()
    script_runners: Texts = ()  # the words before the name of one of `scripts`
    python_runners: Texts = ()  # the words before a Python file, such as manage.py


class Ecosystems(Entry, frozen=True):
    shared: dict[str, Any]  # only a home for anchors
    ecosystems: dict[str, Ecosystem]
    downloads: dict[str, Texts]  # where a registry sends its clients for files
    dev_servers: dict[str, int]


class Manager(Entry, frozen=True):
    root: Texts
    installs: str = ""  # a glob below the root; each match holds one toolchain and nothing private
    shims: str = ""
    version: str = ""  # the folder below the root that a pin of `$tool` and `$version` stands for
    pins: Texts = ()  # sources; a relative file is looked for in the project and then above it
    serves: Texts = ()  # globs of the programs that need `read` and `env`
    read: Texts = ()
    env: dict[str, str] = {}


class Installation(Entry, frozen=True):
    marks: Texts  # globs that all match below its top folder
    parts: Texts
    starts: str = ""
    env: dict[str, str] = {}


class Toolchains(Entry, frozen=True):
    managers: dict[str, Manager]
    installations: dict[str, Installation]
    bins: Texts  # where a version keeps its programs
    aliases: dict[str, str]
    settings: Texts  # in an installation, these may hold a credential
    private: Texts  # neither these nor a folder that holds one is ever granted


def _data(name: str) -> object:
    return yaml.load(files(__package__).joinpath(name).read_bytes(), _LOADER)  # noqa: S506


@cache
def ecosystems() -> Ecosystems:
    return msgspec.convert(_data("ecosystems.yaml"), Ecosystems)


@cache
def toolchains() -> Toolchains:
    return msgspec.convert(_data("toolchains.yaml"), Toolchains)
