"""The tools that read commits and branches."""

import os
import posixpath
import re
from itertools import islice

from stockade.calls.text import fit, one_line
from stockade.calls.tool import Cut, Denied, Failure, Reply, require
from stockade.git import arguments as a
from stockade.git.worker import stored_secrets
from stockade.git.worker.formats import literal, text
from stockade.git.worker.path_arguments import relative_path
from stockade.git.worker.repository import Repository, no_commit
from stockade.git.worker.tools.diffs import (
    Change,
    guarded_diff,
    hidden_among,
    next_field,
    read_changes,
    resolve_range,
    stat_lines,
)
from stockade.git.worker.tools.replies import bounded
from stockade.guards.secret_files import check_for
from stockade_policy.decision import deny
from stockade_policy.paths import join

_LOG_OPTIONS = ("--no-ext-diff", "--no-textconv", "--encoding=UTF-8", "-z")
_LOG = ("log", *_LOG_OPTIONS)
_REV_PATH = re.compile(r"((?:[^:{]|\{[^}]*\})+):(.*)", re.DOTALL)
_MIN_COMMIT_CHARS = 100  # a lower bound on what one commit takes up in a log
_BINARY_CHECK_CHARS = 8000  # as in git, a file is binary if it has a NUL this near its start


def _filters(arguments: a.Log) -> list[str]:
    options = {
        "since": arguments.start_timestamp,
        "until": arguments.end_timestamp,
        "grep": arguments.grep,
        "author": arguments.author,
    }
    return [f"--{name}={value}" for name, value in options.items() if value]


def _pickaxe_commits(repo: Repository, arguments: a.Log, selection: list[str]) -> list[str]:
    """Return the commits that add or remove the `pickaxe` text in a visible file.

    A match in a hidden file does not count, or the model could guess its content letter by letter.
    """
    wanted = arguments.skip + min(arguments.max_count, repo.max_chars // _MIN_COMMIT_CHARS + 1)
    found: dict[str, None] = {}
    repo.will_read.append(["--root", "--no-renames", *selection])
    raw = ("--raw", "--no-abbrev", "--root", "--no-renames")
    with repo.stream(*_LOG, "--format=%H", *raw, f"-S{arguments.pickaxe}", *selection) as out:
        commit = ""
        while len(found) < wanted and (field := next_field(out).strip()):
            if not field.startswith(":"):
                commit = field
                continue
            change = Change(path=next_field(out), in_conflict=False, record=field)
            if commit in found:
                continue
            if not hidden_among(repo, [change], [commit] if arguments.revision else [], staged=False):
                found[commit] = None
    return list(found)[arguments.skip :]


def git_log(repo: Repository, arguments: a.Log) -> Reply:
    spec = ["--", *literal(relative_path(repo, path) for path in arguments.paths)]
    revision = resolve_range(repo, arguments.revision) if arguments.revision else "HEAD"
    form = (*_LOG_OPTIONS, "--format=%H%n%an%n%ai%n%B")
    if arguments.pickaxe:
        matching = _pickaxe_commits(repo, arguments, [*_filters(arguments), "--ignore-missing", revision, *spec])
        if not matching:
            return Reply("Commit history:\n")
        output, cut = repo.run_bounded("log", *form, "--no-walk=unsorted", *matching, "--")
    else:
        page = (f"--max-count={arguments.max_count}", f"--skip={arguments.skip}")
        with repo.stream_log(revision, *form, *page, *_filters(arguments), *spec) as out:
            output, cut = repo.read_bounded(out)
    records = output.split("\0")
    if arguments.stat:
        commits = [record.partition("\n")[0] for record in records[:-1]]
        repo.will_read.append(["--no-walk", "--no-renames", "--diff-merges=first-parent", *commits, *spec])
    # The last record is empty or cut short. It is used only if it is the only one, and its header is whole.
    records = records[:-1] or [record for record in records if record.count("\n") >= 3]

    def entry(record: str) -> str:
        commit, author, date, message = record.split("\n", 3)
        date = f"{date[:19]}{date[20:23]}:{date[23:]}"  # from `2024-01-15 14:30:25 +0100` to `...14:30:25+01:00`
        stat = ""
        if arguments.stat:
            numbers = ("--numstat", "--no-renames", "--diff-merges=first-parent", "--format=", "-1")
            stat = stat_lines(repo, repo.run_fields(*_LOG, *numbers, commit, *spec)) + "\n"
        return f"Commit: {commit}\nAuthor: {author}\nDate: {date}\nMessage: {message}\n{stat}"

    heading = "Commit history:\n"
    shown, more = fit(map(entry, records), repo.max_chars - len(heading))
    cut_kind: Cut = "commits" if shown else "part"
    shown = shown or [entry(record)[: repo.max_chars - len(heading)] for record in records[:1]]
    notice = f"Cut after {len(shown)} commits (limits.output_chars). Go on with skip: {arguments.skip + len(shown)}."
    log = heading + "\n".join(shown)
    return Reply(log, notice, cut=cut_kind) if cut or more else Reply(log)


def git_show(repo: Repository, arguments: a.Show) -> Reply:
    if found := _REV_PATH.fullmatch(arguments.revision):
        return _show_path(repo, repo.commit(found[1]), found[2], arguments.offset)
    repo.without_index()
    header = (*_LOG_OPTIONS, "-1", "--format=%H%n%P%nAuthor: %an <%ae>%nDate:   %ai%n%B")
    patch = () if arguments.paths else ("--raw", "--patch", "--root", "--diff-merges=first-parent", "--unified=3")
    with repo.stream_log(repo.commit_only_spelling(arguments.revision), *header, *patch, "--no-abbrev", "--") as out:
        if not (output := next_field(out, 4 * repo.max_chars)):
            raise no_commit(arguments.revision)
        commit, parents, author, date, message = text(os.fsencode(output)).split("\n", 4)
        indented = "".join(f"    {line}\n" for line in message.rstrip("\n").split("\n"))
        heading = f"commit {commit}\n{author}\n{date}\n\n{indented}\n"
        # Most commits hide nothing and fit, and then this one run of git is enough.
        changes = list(read_changes(out)) if patch and len(heading) < repo.max_chars and out.read(1) else []
        if changes and not hidden_among(repo, changes, [] if arguments.revision == "HEAD" else [commit], staged=False):
            output, cut = repo.read_bounded(out)
            if not cut and len(heading + output) <= repo.max_chars:
                return bounded(repo, heading + output, cut=False, advice="")
    sides = [parents.partition(" ")[0] or repo.empty_tree(), commit]
    return guarded_diff(repo, heading, sides, arguments.paths, a.Diff(repo_path=repo.top))


def _require_no_secret(repo: Repository, commit: str, path: str) -> None:
    if not check_for(join(repo.top, path)):
        return
    blob = repo.run_text("rev-parse", "-q", "--verify", f"{commit}:{path}", codes=(0, 1))
    for secret in stored_secrets.among(repo, [stored_secrets.Blob(path, blob)] if blob else [], [commit]).values():
        instead = "Its other versions may be open. The user can lift this rule with files.except in a policy."
        raise Denied(deny(secret.rule, f"{one_line(path)} is hidden as {commit[:12]} has it", instead))


def _show_path(repo: Repository, commit: str, asked: str, offset: int) -> Reply:
    path = relative_path(repo, asked if asked.startswith(("./", "../")) else join(repo.top, asked))
    name = f"{commit}:{path}"
    kind = repo.run_text("cat-file", "-t", name, codes=(0, 128))
    if kind == "tree":
        require(repo.decide(path, is_dir=True))
        rows = (row.split("\t", 1) for row in repo.run_fields("ls-tree", "-z", "--full-tree", name))
        names = (entry if " blob " in about else f"{entry}/" for about, entry in rows)
        visible = (one_line(entry) for entry in names if not repo.hidden(posixpath.join(path, entry)))
        shown, cut = fit(islice(visible, offset, None), repo.max_chars)
        if not cut:
            return Reply("\n".join(shown))
        notice = f"Cut (limits.output_chars). Go on with offset: {offset + len(shown)}."
        return Reply("\n".join(shown), notice, cut="lines" if shown else "part")
    if kind != "blob":
        raise Failure(f"There is no file '{one_line(path)}' in {commit[:12]}.")
    _require_no_secret(repo, commit, path)
    with repo.stream("cat-file", "blob", name) as out:
        skipped = 0
        while skipped < offset and (piece := out.readline(1 << 16)):
            skipped += piece.endswith(b"\n")
        content, cut = repo.read_bounded(out)
    if "\0" in content[:_BINARY_CHECK_CHARS]:
        return Reply(f"{one_line(path)} is a binary file of {repo.run_text('cat-file', '-s', name)} bytes.")
    if not cut:
        return Reply(content)
    content = content[: content.rfind("\n") + 1] or content
    line_count = max(1, content.count("\n"))
    notice = f"Cut (limits.output_chars). Go on with offset: {offset + line_count}."
    return Reply(content, notice, cut="lines" if content.endswith("\n") else "part")


def require_no_linked_folder(repo: Repository, path: str) -> None:
    """Refuse a path below a symbolic link. Unlike other commands, blame would follow it and read the target."""
    folder = os.path.dirname(join(repo.top, path))
    if os.path.realpath(folder) != folder:
        raise Failure(f"{one_line(path)} lies beyond a symbolic link. Name its real path, or a revision.")


def git_blame(repo: Repository, arguments: a.Blame) -> Reply:
    path = relative_path(repo, arguments.path)
    if not arguments.revision:
        require_no_linked_folder(repo, path)
    lines = []
    if arguments.start_line or arguments.end_line:
        lines.append(f"-L{arguments.start_line or 1},{arguments.end_line or ''}")
    revision = [repo.commit(arguments.revision)] if arguments.revision else []
    for options in (["--full-history", "-m", "--no-renames"], ["--follow"]):
        repo.will_read.append([*options, *revision, "--", *literal([path])])
    if revision:
        _require_no_secret(repo, revision[0], path)
    output, cut = repo.run_bounded("blame", "--no-textconv", *lines, *revision, "--", path)
    return bounded(repo, output, cut, "Go on with start_line.", pages="blame")


def git_branch(repo: Repository, arguments: a.Branches) -> Reply:
    words = {"local": [], "remote": ["--remotes"], "all": ["--all"]}[arguments.branch_type]
    for option, revision in (("--contains", arguments.contains), ("--no-contains", arguments.not_contains)):
        if revision:
            words.append(f"{option}={repo.commit(revision)}")
    output, cut = repo.run_bounded("branch", "--list", *words)
    return bounded(repo, output, cut, "Narrow the list with `contains`.")


def commit_lines(repo: Repository, *span: str) -> str:
    """List every commit of `span` on a line of its own, for a question to the person."""
    found = text(repo.run(*_LOG, "--format=%h %<(72,trunc)%s (%an)", *span, "--"))
    lines = [f"  {one_line(' '.join(line.split())[:200])}" for line in found.split("\0")[:-1]]
    return "\n".join(lines) or "  none"
