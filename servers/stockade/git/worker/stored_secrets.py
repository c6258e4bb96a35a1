"""The secrets among a repository's blobs. The watcher knows only of those that are on the disk now."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from stockade.git.worker import own_blobs
from stockade.git.worker.intent import StoredSecret
from stockade.git.worker.repository import Repository
from stockade.guards.facts import Facts, with_facts
from stockade.guards.secret_files import Check, check_for, rule_for
from stockade.guards.secret_rules import PRIVATE_KEY
from stockade.guards.worker import commits as history
from stockade_policy.builtin import DEPENDENCY_FOLDERS
from stockade_policy.files import decide_path
from stockade_policy.model import MB

MAX_REMEMBERED = 100_000

_ID = re.compile(r"\b(?!0+\b)[0-9a-f]{40,64}\b")
_RAW = ("--raw", "-z", "--no-abbrev", "--no-renames")

_verdicts: dict[tuple[str, str, Check], str] = {}  # by repository, blob and check: a rule


class Blob(NamedTuple):
    path: str
    id: str


def ids_in(text: str) -> list[str]:
    return _ID.findall(text)


def blobs_in(record: str, path: str) -> list[Blob]:
    """Each side of a `--raw --no-abbrev` record. A submodule's commit is no blob."""
    count, fields = record.count(":") + 1, record.lstrip(":").split()
    sides = zip(fields[:count], fields[count : 2 * count], strict=True)
    return [Blob(path, name) for mode, name in sides if mode.startswith("100") and name.strip("0")]


def changed_by(repo: Repository, commits: Iterable[str]) -> list[tuple[str, str]]:
    """Each raw record, with its path. A second id on a commit's line stands for its parent."""
    lines = "".join(f"{commit}\n" for commit in commits if commit).encode()
    words = ("diff-tree", "--stdin", "-r", *_RAW, "--root", "--no-commit-id", "--diff-merges=first-parent")
    fields = repo.names(*words, stdin=lines) if lines else []
    return list(zip(fields[0::2], fields[1::2], strict=True))


def differing(repo: Repository, *sides: str, new: bool = False) -> list[Blob]:
    """The files of a diff's old side, or of its new one."""
    fields = repo.names("diff", *_RAW, "--ignore-submodules", *sides)
    rows = ((record.split()[3 if new else 2], path) for record, path in zip(fields[0::2], fields[1::2], strict=True))
    return [Blob(path, name) for name, path in rows if ids_in(name)]


def off_the_branches(repo: Repository, commits: Iterable[str], *options: str) -> list[str]:
    """These commits and their ancestors, as far as no branch, tag or HEAD leads to them. A stash's are such."""
    lines = "".join(f"{commit}\n" for commit in commits if commit).encode()
    words = ("rev-list", *options, "--ignore-missing", "--stdin", "--not", "--branches", "--remotes", "--tags", "HEAD")
    return repo.run(*words, "--", stdin=lines).decode().split() if lines else []


def among(
    repo: Repository, blobs: Iterable[Blob], commits: Sequence[str] = (), *, staged: bool = False
) -> dict[Blob, StoredSecret]:
    """Logins and policies count wherever they are. Keys count if they may be `staged`, or come from `commits` that are
    on no branch. Only then is a file read whose name suggests no secret, so a diff of commits reads few.
    """
    checks = {blob: check for blob in blobs if (check := _check_for(repo, blob.path))}
    is_loose = bool(checks and off_the_branches(repo, commits, "--max-count=1"))
    if not is_loose:
        unlikely = {blob for blob, check in checks.items() if not (check.is_likely or (staged and check.is_for_keys))}
        uncommitted = {blob.id for blob in _staged(repo)} if staged and unlikely else set()
        checks = {blob: check for blob, check in checks.items() if blob not in unlikely or blob.id in uncommitted}
    found = {
        blob: secret
        for blob, secret in _read(repo, checks)
        if not own_blobs.has(repo, blob.id) and _is_hidden(repo, secret)
    }
    keys = {blob.id for blob, secret in found.items() if secret.rule == PRIVATE_KEY}
    if keys and (is_loose or staged):
        keys = _test_keys(repo, keys)
    return {blob: secret for blob, secret in found.items() if secret.rule != PRIVATE_KEY or blob.id not in keys}


def note(repo: Repository, blobs: Iterable[Blob], commits: Sequence[str] = (), *, staged: bool = False) -> None:
    """The call is to move these blobs. The person is asked about the secrets among them."""
    repo.moved_secrets.update(among(repo, blobs, commits, staged=staged).values())


def note_staged_keys(repo: Repository) -> None:
    """The call is to commit the index. A key in it may have left the disk, and would count as a test key afterwards."""
    secrets = among(repo, _staged(repo), staged=True)
    repo.moved_secrets.update(secret for secret in secrets.values() if secret.rule == PRIVATE_KEY)


def note_renamable(repo: Repository, paths: Collection[str], onto: str) -> None:
    """The call is to merge a change that may rename these paths. Git would move what the other side has there."""
    checked = {path for path in paths if _check_for(repo, path)}
    if not checked:
        return
    rows = [entry.split("\t", 1) for entry in repo.names("ls-files", "-z", "--stage")]
    commits = [commit] if (commit := repo.find_commit(onto)) else []
    rows += [entry.split("\t", 1) for commit in commits for entry in repo.names("ls-tree", "-r", "-z", commit)]
    files = ((about, path) for about, path in rows if path in checked and about.startswith("100"))
    note(repo, (Blob(path, name) for about, path in files for name in ids_in(about)), commits, staged=True)


def _staged(repo: Repository) -> list[Blob]:
    return differing(repo, "--cached", "--", new=True)


def _check_for(repo: Repository, path: str) -> Check | None:
    """Only a dependency folder inside the repository counts, and none that its work tree lies in."""
    folders = path.lower().split("/")[:-1]
    if folders:
        return check_for(path) if set(folders).isdisjoint(DEPENDENCY_FOLDERS) else None
    checks = [check for name in repo.judged_as(path) if (check := check_for(name))]  # the top can be `.cargo`
    return max(checks, key=lambda check: bool(check.login), default=None)


def _test_keys(repo: Repository, keys: Collection[str]) -> set[str]:
    def run(words: Sequence[str], stdin: bytes) -> bytes:
        return repo.run(*words, stdin=stdin, codes=(0, 128))

    found = {blob for blob, path in history.in_head(run, keys) if not repo.decide(path).denied}
    if rest := set(keys) - found:
        entries = history.in_history(run, rest, history.tips(run))
        found.update(blob for blob, path in entries if not repo.decide(path).denied)
    return found


def _is_hidden(repo: Repository, secret: StoredSecret) -> bool:
    """As a file with this content would be."""
    names = repo.judged_as(secret.path)
    facts = Facts(guarded={(name, secret.rule) for name in names})
    files = replace(with_facts(repo.files, facts), twins={})
    return any(decide_path(files, name, "read").denied for name in names)


def _read(repo: Repository, checks: dict[Blob, Check]) -> Iterator[tuple[Blob, StoredSecret]]:
    store = repo.layout.common_dir
    if len(_verdicts) > MAX_REMEMBERED:
        _verdicts.clear()
    unread: dict[str, set[Check]] = {}
    for blob, check in checks.items():
        if (store, blob.id, check) not in _verdicts:
            unread.setdefault(blob.id, set()).add(check)
    for name, size, content in _contents(repo, repo.present(unread)) if unread else ():
        for check in unread[name]:
            is_read = size <= check.most_bytes
            rule = (rule_for(check, content) if is_read else check.if_larger) if size else ""
            _verdicts[store, name, check] = rule
    for blob, check in checks.items():
        if rule := _verdicts.get((store, blob.id, check), ""):  # git cannot show one that is missing
            yield blob, StoredSecret(blob.path, rule)


def _contents(repo: Repository, ids: Sequence[str]) -> Iterator[tuple[str, int, bytes]]:
    """Each id, with its size and its first megabyte."""
    with repo.stream("cat-file", "--batch", "--buffer", stdin="".join(f"{name}\n" for name in ids).encode()) as out:
        while heading := out.readline().split():
            if len(heading) == 3:
                size = int(heading[2])
                content = out.read(min(size, MB))
                for start in range(len(content), size + 1, MB):  # a newline follows
                    out.read(min(MB, size + 1 - start))
                yield heading[0].decode(), size, content
