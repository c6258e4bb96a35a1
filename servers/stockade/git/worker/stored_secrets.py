"""Finding the secrets among a repository's blobs. The watcher knows only of secrets that are on the disk now."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from msgspec.structs import replace

from stockade.git.worker import own_blobs
from stockade.git.worker.formats import narrowed_to
from stockade.git.worker.intent import StoredSecret
from stockade.git.worker.repository import Repository
from stockade.guards.facts import Facts, with_facts
from stockade.guards.secret_files import Check, check_for, rule_for
from stockade.guards.secret_rules import PRIVATE_KEY
from stockade.guards.worker import commits as history
from stockade_policy.builtin import DEPENDENCY_FOLDERS
from stockade_policy.files import decide_path
from stockade_policy.model import MB

MAX_CACHED_VERDICTS = 100_000

_ID = re.compile(r"\b(?!0+\b)[0-9a-f]{40,64}\b")
_SUBMODULE = "160000"
_RAW = ("--raw", "-z", "--no-abbrev", "--no-renames")

_verdicts: dict[tuple[str, str, Check], str] = {}  # (repository, blob, check) -> the rule that hides it, or ""


class Blob(NamedTuple):
    path: str
    id: str


def ids_in(text: str) -> list[str]:
    return _ID.findall(text)


def blobs_in(record: str, path: str) -> list[Blob]:
    """Return the regular files on each side of a `--raw --no-abbrev` record. Links and submodules are left out."""
    count, fields = record.count(":") + 1, record.lstrip(":").split()
    sides = zip(fields[:count], fields[count : 2 * count], strict=True)
    return [Blob(path, name) for mode, name in sides if mode.startswith("100") and name.strip("0")]


def changed_by(repo: Repository, commits: Iterable[str]) -> list[tuple[str, str]]:
    """Return each raw record of the commits' changes, with its path. An item's second id is used as its parent."""
    lines = "".join(f"{commit}\n" for commit in commits if commit).encode()
    words = ("diff-tree", "--stdin", "-r", *_RAW, "--root", "--no-commit-id", "--diff-merges=first-parent")
    fields = repo.run_fields(*words, stdin=lines) if lines else []
    return list(zip(fields[0::2], fields[1::2], strict=True))


def differing(repo: Repository, *sides: str) -> list[tuple[str, str]]:
    """Return each raw record of a diff, with its path."""
    fields = repo.run_fields("diff", *_RAW, "--ignore-submodules=dirty", *sides)
    return list(zip(fields[0::2], fields[1::2], strict=True))


def blobs_of_side(changes: Iterable[tuple[str, str]], side: Literal["old", "new"]) -> list[Blob]:
    """Return the blobs on one side of these raw records. Submodules are left out."""
    blobs = []
    for record, path in changes:
        old_mode, new_mode, old, new, _ = record.removeprefix(":").split()
        mode, name = (old_mode, old) if side == "old" else (new_mode, new)
        if mode != _SUBMODULE and ids_in(name):
            blobs.append(Blob(path, name))
    return blobs


def off_the_branches(repo: Repository, commits: Iterable[str], *options: str) -> list[str]:
    """Return those of the commits and their ancestors that no branch, tag or HEAD reaches, such as a stash's."""
    lines = "".join(f"{commit}\n" for commit in commits if commit).encode()
    words = ("rev-list", *options, "--ignore-missing", "--stdin", "--not", "--branches", "--remotes", "--tags", "HEAD")
    return repo.run(*words, "--", stdin=lines).decode().split() if lines else []


def among(
    repo: Repository, blobs: Iterable[Blob], commits: Sequence[str] = (), *, staged: bool = False
) -> dict[Blob, StoredSecret]:
    """Return the blobs that hold a secret, each with the rule that hides it.

    Logins and policies count wherever they are. Private keys count only if the blobs may be `staged`, or if one of
    `commits` is on no branch. Only in those cases is a file read whose name suggests no secret, so a diff between
    commits reads few files.
    """
    checks = _checks_for(repo, blobs)
    is_off_branch = bool(checks and off_the_branches(repo, commits, "--max-count=1"))
    if not is_off_branch:
        unlikely = {blob for blob, check in checks.items() if not (check.is_likely or (staged and check.is_for_keys))}
        uncommitted = {blob.id for blob in staged_blobs(repo)} if staged and unlikely else set()
        checks = {blob: check for blob, check in checks.items() if blob not in unlikely or blob.id in uncommitted}
    return _secrets(repo, checks, with_keys=is_off_branch or staged)


def _secrets(repo: Repository, checks: dict[Blob, Check], *, with_keys: bool) -> dict[Blob, StoredSecret]:
    found = {
        blob: secret
        for blob, secret in _scan(repo, checks)
        if not own_blobs.is_own(repo, blob.id) and _is_hidden(repo, secret)
    }
    key_ids = {blob.id for blob, secret in found.items() if secret.rule == PRIVATE_KEY}
    # A key that is already committed on a branch is taken for a test key, and is not hidden.
    test_keys = _committed_keys(repo, key_ids) if key_ids and with_keys else key_ids
    return {blob: secret for blob, secret in found.items() if secret.rule != PRIVATE_KEY or blob.id not in test_keys}


def note_moved(repo: Repository, blobs: Iterable[Blob], commits: Sequence[str] = (), *, staged: bool = False) -> None:
    """Record the secrets among blobs that the call is about to move, so that the person is asked about them."""
    repo.moved_secrets.update(among(repo, blobs, commits, staged=staged).values())


def note_staged_keys(repo: Repository, staged: Iterable[Blob]) -> None:
    """Record the private keys among the `staged_blobs`, before they are committed.

    Such a key may no longer be on the disk, and once committed it would be shown as a test key.
    """
    secrets = _secrets(repo, _checks_for(repo, staged), with_keys=True)
    repo.moved_secrets.update(secret for secret in secrets.values() if secret.rule == PRIVATE_KEY)


def note_renamable(repo: Repository, paths: Collection[str], onto: str) -> None:
    """Record the secrets that the index or `onto` has at these paths, since merging a rename would move them."""
    checked = {path for path in paths if _check_for(repo, path)}
    if not checked:
        return
    index = repo.index()
    rows = [(stage[2:], path) for path in checked for stage in index.value(path).splitlines()]
    commits = []
    if commit := repo.find_commit(onto):
        commits.append(commit)
        entries = (
            entry.partition("\t")
            for entry in repo.run_fields("ls-tree", "-r", "-z", commit, "--", *narrowed_to(checked))
        )
        rows += [(about, path) for about, _, path in entries]
    files = ((about, path) for about, path in rows if path in checked and about.startswith("100"))
    note_moved(repo, (Blob(path, name) for about, path in files for name in ids_in(about)), commits, staged=True)


def staged_blobs(repo: Repository) -> list[Blob]:
    return blobs_of_side(differing(repo, "--cached", "--ignore-submodules", "--"), "new")


def _checks_for(repo: Repository, blobs: Iterable[Blob]) -> dict[Blob, Check]:
    return {blob: check for blob in blobs if (check := _check_for(repo, blob.path))}


def _check_for(repo: Repository, path: str) -> Check | None:
    """Return the check for secrets that applies to a path, if any.

    Files in a dependency folder are exempt, but only if that folder is inside the work tree rather than above it.
    """
    folders = path.lower().split("/")[:-1]
    if folders:
        return check_for(path) if set(folders).isdisjoint(DEPENDENCY_FOLDERS) else None
    checks = [check for name in repo.judged_as(path) if (check := check_for(name))]  # the top can be `.cargo`
    return max(checks, key=lambda check: bool(check.login), default=None)


def _committed_keys(repo: Repository, keys: Collection[str]) -> set[str]:
    """Return the keys that HEAD or the history has at a visible path."""

    def run(words: Sequence[str], stdin: bytes) -> bytes:
        return repo.run(*words, stdin=stdin, codes=(0, 128))

    found = {blob for blob, path in history.in_head(run, keys) if not repo.decide(path).denied}
    if rest := set(keys) - found:
        entries = history.in_history(run, rest, history.tips(run))
        found.update(blob for blob, path in entries if not repo.decide(path).denied)
    return found


def _is_hidden(repo: Repository, secret: StoredSecret) -> bool:
    """Return whether the policy would hide a file with this secret at this path."""
    names = repo.judged_as(secret.path)
    facts = Facts(guarded={(name, secret.rule) for name in names})
    files = replace(with_facts(repo.files, facts), twins={})
    return any(decide_path(files, name, "read").denied for name in names)


def _scan(repo: Repository, checks: dict[Blob, Check]) -> Iterator[tuple[Blob, StoredSecret]]:
    """Yield the blobs in which their check finds a secret. Results are cached by blob."""
    store = repo.layout.common_dir
    if len(_verdicts) > MAX_CACHED_VERDICTS:
        _verdicts.clear()
    unread: dict[str, set[Check]] = {}
    for blob, check in checks.items():
        if (store, blob.id, check) not in _verdicts:
            unread.setdefault(blob.id, set()).add(check)
    if unread:
        for name, size, content in _contents(repo, repo.present(unread)):
            for check in unread[name]:
                if not size:
                    rule = ""
                elif size <= check.most_bytes:
                    rule = rule_for(check, content)
                else:
                    rule = check.if_larger
                _verdicts[store, name, check] = rule
    for blob, check in checks.items():
        if rule := _verdicts.get((store, blob.id, check), ""):  # a missing blob has no verdict, but cannot be shown
            yield blob, StoredSecret(blob.path, rule)


def _contents(repo: Repository, ids: Sequence[str]) -> Iterator[tuple[str, int, bytes]]:
    """Yield each blob's id, size and first megabyte."""
    with repo.stream("cat-file", "--batch", "--buffer", stdin="".join(f"{name}\n" for name in ids).encode()) as out:
        while heading := out.readline().split():
            if len(heading) == 3:
                size = int(heading[2])
                content = out.read(min(size, MB))
                for start in range(len(content), size + 1, MB):  # skip the rest, and the newline after it
                    out.read(min(MB, size + 1 - start))
                yield heading[0].decode(), size, content
