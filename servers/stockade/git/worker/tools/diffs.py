"""Diffs that leave hidden files out."""

import os
import re
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

from stockade.calls.text import fit, one_line
from stockade.calls.tool import Failure, Reply
from stockade.git import arguments as a
from stockade.git.worker import stored_secrets, submodules
from stockade.git.worker.repository import Repository, excluding, literal
from stockade.git.worker.tools.status import bounded, left_out

MAX_ROUNDS = 4
_DIFF = ("diff", "--no-ext-diff", "--no-textconv")
_COUNTS_CHARS = 3000


class Change(NamedTuple):
    path: str
    in_conflict: bool
    record: str  # with modes and ids


def next_field(out: IO[bytes], most: int = 1 << 20) -> str:
    """Up to the next NUL, and not a byte further."""
    found = b""
    while len(found) < most and (chunk := out.peek(1)):  # type: ignore[attr-defined]
        end = chunk.find(b"\0")
        found += out.read(end + 1 if end >= 0 else len(chunk))
        if end >= 0:
            break
    return os.fsdecode(found[:-1])


def changed(out: IO[bytes]) -> Iterator[Change]:
    """The paths in the `--raw -z --no-abbrev` list at the start of a diff."""
    while record := next_field(out):
        if not record.startswith(":"):
            raise Failure("Git's diff has a form that Stockade does not know, so it cannot be checked.")
        for _ in range(2 if record.split()[-1][0] in "RC" and record[1] != ":" else 1):
            path = next_field(out)
            is_submodule = "160000" in record.replace(":", "").split()[:2]
            yield Change(f"{path}/" if is_submodule else path, record[1] == ":", record)
        if record[1] == ":" and out.peek(1)[:1] != b":":  # type: ignore[attr-defined]
            return


def hidden_among(repo: Repository, changes: Sequence[Change], commits: Sequence[str], *, staged: bool) -> set[str]:
    """By their paths, or by what either side holds."""
    hidden = {found for change in changes if (found := repo.hidden(change.path))}
    blobs = (blob for change in changes for blob in stored_secrets.blobs_in(change.record, change.path))
    return hidden | {blob.path for blob in stored_secrets.among(repo, blobs, commits, staged=staged)}


def guarded_diff(repo: Repository, heading: str, sides: Sequence[str], paths: Sequence[str], options: a.Diff) -> Reply:
    """One git process lists the paths and then prints the patch, so the list that is judged is the patch's own."""
    words = (*_DIFF, f"--unified={options.context_lines}", *sides)
    wanted = literal(map(repo.relative, paths))
    hidden: set[str] = set()
    conflicts: set[str] = set()
    commits = stored_secrets.ids_in(" ".join(sides))
    for _ in range(MAX_ROUNDS):
        spec = ["--", *wanted, *excluding(sorted(hidden | conflicts))]
        known = len(hidden | conflicts)
        with repo.stream(*words, "--raw", "-z", "--no-abbrev", "--patch", *spec) as out:
            changes = list(changed(out))
            hidden |= hidden_among(repo, changes, commits, staged=len(commits) < 2)
            conflicts.update(
                each.path.rstrip("/") for each in changes if each.in_conflict and not repo.hidden(each.path)
            )
            conflicts -= hidden
            if len(hidden | conflicts) == known:
                said, cut = ("", False) if options.stat else repo.take(out)
                break
    else:
        raise Failure("Hidden files keep changing. Try again.")
    visible = ["--", *wanted, *excluding(sorted(hidden))]
    if options.stat:
        said, cut = _stat(repo, sides, visible), False
    elif conflicts:  # beside a list, git prints no patch for these
        said = repo.head(*words, "--", *literal(sorted(conflicts)))[0] + said
    advice = "Ask for one file with `paths`."
    if not options.stat and (cut or len(heading + said) > repo.room):
        counts, more = fit(_stat(repo, sides, visible).split("\n")[::-1], _COUNTS_CHARS)
        advice += " Lines added and removed:\n" + ("...\n" if more else "") + "\n".join(counts[::-1])
    return bounded(repo, heading + said, cut, advice, left_out(len(hidden)))


def counts(repo: Repository, records: Sequence[str]) -> Iterator[tuple[str, str, str]]:
    """The visible entries of `--numstat -z --no-renames`."""
    for added, removed, path in (record.split("\t", 2) for record in records):
        if not repo.hidden(path):
            yield added, removed, path


def stat_lines(repo: Repository, records: Sequence[str]) -> str:
    rows = list(counts(repo, records))
    lines = [f" {one_line(path)} | {'binary' if plus == '-' else f'+{plus} -{minus}'}" for plus, minus, path in rows]
    plus, minus = (sum(int(row[column]) for row in rows if row[0] != "-") for column in (0, 1))
    files = "file" if len(rows) == 1 else "files"
    total = f" {len(rows)} {files} changed, {plus} insertions(+), {minus} deletions(-)"
    return "\n".join([*lines, total]) if rows else ""


def _stat(repo: Repository, sides: Sequence[str], spec: Sequence[str]) -> str:
    return stat_lines(repo, repo.names(*_DIFF, "--numstat", "-z", "--no-renames", *sides, *spec))


def span(repo: Repository, target: str) -> str:
    """A commit, `a..b` or `a...b`, spelt with ids."""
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
    return guarded_diff(repo, heading, [span(repo, arguments.target)], arguments.paths, arguments)
