"""Which keys of git's configuration may pass into a sandbox, and which of the person's settings hold."""

import re
from collections.abc import Collection

from msgspec import Struct

from stockade.calls.tool import Failure
from stockade.guards.git_inputs import Setting
from stockade.guards.host import HostView

# Only these keys reach a sandbox's git unchanged. None of them names a program or a path.
HARMLESS = re.compile(
    r"""core\.(repositoryformatversion|filemode|symlinks|ignorecase|precomposeunicode|autocrlf|eol|safecrlf|quotepath
        |abbrev|sparsecheckout(cone)?|logallrefupdates|sharedrepository|trustctime|checkstat|splitindex|commentchar
        |untrackedcache|whitespace|compression|bigfilethreshold|preloadindex)
    |extensions\.(?!worktreeconfig$)\w+ | index\.\w+ | feature\.manyfiles | advice\.\w+
    |(user|author|committer)\.(name|email|useconfigonly)
    |diff\.(algorithm|renames|renamelimit|indentheuristic|noprefix|mnemonicprefix|ignoresubmodules|interhunkcontext)
    |diff\..+\.(xfuncname|binary) | status\.(showuntrackedfiles|renames|showstash|aheadbehind)
    |branch\.sort | branch\..+\.(remote|merge) | remote\..+\.(fetch|promisor|partialclonefilter|tagopt)
    |merge\.(ff|conflictstyle|renames|renamelimit|renormalize|log) | submodule\..+\.(ignore|active)""",
    re.VERBOSE,
)
FILTER = re.compile(r"filter\.(.+)\.(?:clean|smudge|process|required)")
PUBLIC_KEY = re.compile(r"(?:key::)?((?:ssh|ecdsa|sk)-[\w@.-]+ AAAA[\w+/=]+)")

_READ_BY_WORKERS = (
    "include.path", "core.hookspath", "core.excludesfile", "core.attributesfile",
    "commit.gpgsign", "tag.gpgsign", "tag.forcesignannotated", "gpg.format", "user.signingkey",
)  # fmt: skip


class Personal(Struct, frozen=True):
    """The part of the person's own git configuration that workers get. It has no logins."""

    settings: tuple[Setting, ...]
    conditions: tuple[str, ...]  # of every `includeIf`
    files: dict[str, bytes]  # their ignore and attribute files


def private_key_path(ssh_key: str) -> str:
    """Return the path of the private key that belongs to a public key or a certificate."""
    return ssh_key.removesuffix(".pub").removesuffix("-cert")


def for_workers(view: HostView) -> Personal:
    def wanted(setting: Setting) -> bool:
        key = setting.key
        return bool(key in _READ_BY_WORKERS or HARMLESS.fullmatch(key) or FILTER.fullmatch(key))

    conditions = dict.fromkeys(condition for setting in view.git_settings for condition in setting.conditions)
    return Personal(tuple(filter(wanted, view.git_settings)), tuple(conditions), view.git_files)


def require_readable(view: HostView) -> None:
    if view.damaged:
        path = view.damaged[0]
        raise Failure(f"Git cannot read its configuration in {path}. The user can run `git config --list` to see why.")


def applicable(settings: Collection[Setting], conditions: Collection[str]) -> list[Setting]:
    """Return the settings whose `includeIf` conditions are all among `conditions`."""
    return [setting for setting in settings if all(condition in conditions for condition in setting.conditions)]
