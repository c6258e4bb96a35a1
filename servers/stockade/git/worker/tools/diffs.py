"""Diffs that leave hidden files out."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

from stockade.calls.text import fit, one_line
from stockade.calls.tool import Failure, Reply
from stockade.git import arguments as a
from stockade.git.worker import stored_secrets, submodules
from stockade.git.worker.formats import excluding, literal
from stockade.git.worker.path_arguments import relative_path
from stockade.git.worker.repository import Repository
from stockade.git.worker.tools.replies import bounded
from stockade.git.worker.tools.status import hidden_notice

MAX_ROUNDS = 4
_DIFF = ("diff", "--no-ext-diff", "--no-textconv")
_MAX_STAT_CHARS = 3000


class Change(NamedTuple):
    path: str
    in_conflict: bool
    record: str  # the `--raw` record, with modes and ids


def next_field(out: IO[bytes], max_bytes: int = 1 << 20) -> str:
    """Read up to and including the next NUL, and no further. Returns the text before it."""
    found = b""
    while len(found) < max_bytes and (chunk := out.peek(1)):  # type: ignore[attr-defined]
        end = chunk.find(b"\0")
        found += out.read(end + 1 if end >= 0 else len(chunk))
        if end >= 0:
            break
    return os.fsdecode(found[:-1])


def read_changes(out: IO[bytes]) -> Iterator[Change]:
    """Yield the changes in the `--raw -z --no-abbrev` list at the start of a diff."""
    while record := next_field(out):
        if not record.startswith(":"):
            raise Failure("Git's diff has a form that Stockade does not know, so it cannot be checked.")
        in_conflict = record[1] == ":"  # a combined diff has a colon for each side
        is_rename_or_copy = record.split()[-1][0] in "RC" and not in_conflict
        is_submodule = "160000" in record.replace(":", "").split()[:2]
        path_count = 2 if is_rename_or_copy else 1
        for _ in range(path_count):
            path = next_field(out)
            yield Change(f"{path}/" if is_submodule else path, in_conflict, record)
        if in_conflict and out.peek(1)[:1] != b":":  # type: ignore[attr-defined]
            return


def hidden_among(repo: Repository, changes: Sequence[Change], commits: Sequence[str], *, staged: bool) -> set[str]:
    """Return the changed paths that are hidden, either by name or because one side holds a secret."""
    hidden = {found for change in changes if (found := repo.hidden(change.path))}
    blobs = (blob for change in changes for blob in stored_secrets.blobs_in(change.record, change.path))
    return hidden | {blob.path for blob in stored_secrets.among(repo, blobs, commits, staged=staged)}


def guarded_diff(repo: Repository, heading: str, sides: Sequence[str], paths: Sequence[str], options: a.Diff) -> Reply:
    """Return a diff without hidden files. Git is run again with those excluded, until it lists none.

    One git process lists the paths and then prints the patch, so no file can change between the check and the patch.
    """
    words = (*_DIFF, f"--unified={options.context_lines}", *sides)
    wanted = literal(relative_path(repo, path) for path in paths)
    hidden: set[str] = set()
    conflicts: set[str] = set()
    commits = stored_secrets.ids_in(" ".join(sides))
    for _ in range(MAX_ROUNDS):
        spec = ["--", *wanted, *excluding(sorted(hidden | conflicts))]
        excluded_count = len(hidden | conflicts)
        with repo.stream(*words, "--raw", "-z", "--no-abbrev", "--patch", *spec) as out:
            changes = list(read_changes(out))
            hidden |= hidden_among(repo, changes, commits, staged=len(commits) < 2)
            conflicts.update(
                each.path.rstrip("/") for each in changes if each.in_conflict and not repo.hidden(each.path)
            )
            conflicts -= hidden
            if len(hidden | conflicts) == excluded_count:
                output, cut = ("", False) if options.stat else repo.read_bounded(out)
                break
    else:
        raise Failure("Hidden files keep changing. Try again.")
    visible = ["--", *wanted, *excluding(sorted(hidden))]
    if options.stat:
        output, cut = _stat(repo, sides, visible), False
    elif conflicts:  # together with `--raw`, git prints no patch for a conflict
        output = repo.run_bounded(*words, "--", *literal(sorted(conflicts)))[0] + output
    advice = "Ask for one file with `paths`."
    if not options.stat and (cut or len(heading + output) > repo.max_chars):
        stat_tail, more = fit(_stat(repo, sides, visible).split("\n")[::-1], _MAX_STAT_CHARS)
        advice += " Lines added and removed:\n" + ("...\n" if more else "") + "\n".join(stat_tail[::-1])
    return bounded(repo, heading + output, cut, advice, hidden_notice(len(hidden)))


def counts(repo: Repository, records: Sequence[str]) -> Iterator[tuple[str, str, str]]:
    """Yield the lines added, the lines removed and the path of each visible `--numstat -z --no-renames` record."""
    for added, removed, path in (record.split("\t", 2) for record in records):
        if not repo.hidden(path):
            yield added, removed, path


def stat_lines(repo: Repository, records: Sequence[str]) -> str:
    rows = list(counts(repo, records))
    if not rows:
        return ""
    lines = []
    total_added = total_removed = 0
    for added, removed, path in rows:
        if added == "-":
            lines.append(f" {one_line(path)} | binary")
        else:
            lines.append(f" {one_line(path)} | +{added} -{removed}")
            total_added += int(added)
            total_removed += int(removed)
    files = "file" if len(rows) == 1 else "files"
    lines.append(f" {len(rows)} {files} changed, {total_added} insertions(+), {total_removed} deletions(-)")
    return "\n".join(lines)


def _stat(repo: Repository, sides: Sequence[str], spec: Sequence[str]) -> str:
    return stat_lines(repo, repo.run_fields(*_DIFF, "--numstat", "-z", "--no-renames", *sides, *spec))


def resolve_range(repo: Repository, target: str) -> str:
    """Resolve a commit, `a..b` or `a...b` to the same form with commit ids."""
    if found := re.fullmatch(r"(.*?)(\.\.\.?)(.*)", target, re.DOTALL):
        return repo.commit(found[1] or "HEAD") + found[2] + repo.commit(found[3] or "HEAD")
    return repo.commit(target)


def git_diff_unstaged(repo: Repository, arguments: a.Diff) -> Reply:
    submodules.disable_filters(repo)
    return guarded_diff(repo, "Unstaged changes:\n", [], arguments.paths, arguments)


def git_diff_staged(repo: Repository, arguments: a.Diff) -> Reply:
    return guarded_diff(repo, "Staged changes:\n", ["--cached"], arguments.paths, arguments)


def git_diff(repo: Repository, arguments: a.DiffTarget) -> Reply:
    submodules.disable_filters(repo)
    heading = f"Diff with {one_line(arguments.target)}:\n"
    return guarded_diff(repo, heading, [resolve_range(repo, arguments.target)], arguments.paths, arguments)
