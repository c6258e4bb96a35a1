"""The tools that change the index, commits and branches, but not the work tree."""

import os
import re

from stockade.calls.text import one_line, some_of
from stockade.calls.tool import Effect, Failure, Reply
from stockade.git import arguments as a
from stockade.git.worker import submodules
from stockade.git.worker.guard import check_filters
from stockade.git.worker.repository import MAX_LISTED, Repository, listed, literal, nul_list
from stockade.git.worker.status import entries
from stockade_policy.paths import join

MAX_IGNORED = 5

_CACHE = re.compile(r"(?:cache_*/|\.py[co])$")


def _pathspec(repo: Repository, path: str) -> str:
    """A glob is safe here, because what it matches is judged name by name."""
    if os.path.lexists(join(repo.top, path)):
        return literal([path])[0]
    spec = f":(top){path}" if re.search(r"[*?\[]", path) else literal([path])[0]
    if not repo.run("ls-files", "-z", "--cached", "--others", "--", spec):
        raise Failure(f"'{one_line(path)}' matches no file, so nothing was staged.")
    return spec


def _ignored_notice(ignored: list[str], named: list[str]) -> str:
    """Those that the call named, and a few others. Caches are only counted, since nobody misses them."""
    asked_for = {path for path in ignored if path.rstrip("/") in named}
    others = [path for path in ignored if path not in asked_for and not _CACHE.search(path)]
    others.sort(key=lambda path: (path.rstrip("/").count("/"), path))
    shown = [*sorted(asked_for)[:MAX_LISTED], *others[:MAX_IGNORED]]
    if not shown:
        return f"Left out, because git ignores them: caches ({len(ignored)})."
    more = f" and {len(ignored) - len(shown)} more" if len(ignored) > len(shown) else ""
    return f"Left out, because git ignores them: {some_of(map(one_line, shown), len(shown))}{more}."


def git_add(repo: Repository, arguments: a.Add) -> Effect:
    named = [repo.relative(path) for path in arguments.files]
    spec = ["--", *(_pathspec(repo, path) for path in named)]
    staged = []
    ignored = []
    rules = set()
    for letters, path in entries(repo, "-uall", "--ignored=matching", "--ignore-submodules=dirty", *spec):
        if letters[1] == " ":
            continue
        if repo.hidden(path):
            rules.add(repo.decide(path).rule)
        elif letters == "!!":
            ignored.append(path)
        else:
            staged.append(path.rstrip("/"))
    check_filters(repo, staged, staging=True)
    notes = []
    if ignored:
        notes.append(_ignored_notice(ignored, named))
    if rules:
        notes.append(f"Left out: hidden files ({listed(rules)}).")
    notice = "\n".join(notes)

    def effect() -> Reply:
        if not staged:
            return Reply("No changes were staged: these paths hold nothing new that may be added.", notice)
        if dict(repo.config.settings).get("core.sparsecheckout") == "true":  # git objects outside the cone
            repo.run(
                "add", "--dry-run", "--pathspec-from-file=-", "--pathspec-file-nul", stdin=nul_list(literal(staged))
            )
        # Not `git add`: exactly the names that were judged, whatever happens to .gitignore meanwhile.
        repo.run("update-index", "--add", "--remove", "--replace", "-z", "--stdin", stdin=nul_list(staged))
        return Reply("Files staged successfully", notice)

    return effect


def git_reset(repo: Repository, arguments: a.InRepo) -> Effect:
    def effect() -> Reply:
        submodules.disable_filters(repo)
        repo.run("reset", "-q", "--", ".")  # with a path, a merge in progress stays so
        return Reply("All staged changes reset")

    return effect


def require_signing(repo: Repository) -> None:
    if why := repo.config.cannot_sign:
        raise Failure(f"commit.gpgsign is on, but {why}. Nothing was committed.")


def git_commit(repo: Repository, arguments: a.Commit) -> Effect:
    submodules.disable_filters(repo)
    repo.run("diff", "--cached", "--quiet", "--no-ext-diff", "--ignore-submodules=none", codes=(0, 1))
    if repo.code == 0 and not repo.find_commit("MERGE_HEAD"):
        raise Failure("No changes are staged, so nothing was committed. Use git_add first.")
    require_signing(repo)

    def effect() -> Reply:
        repo.run("commit", "-q", "--cleanup=whitespace", "--file=-", stdin=arguments.message.encode())
        return Reply(f"Changes committed successfully with hash {repo.commit('HEAD')}")

    return effect


def branch_ref(repo: Repository, name: str) -> str:
    repo.run("check-ref-format", f"refs/heads/{name}", codes=(0, 1))
    if repo.code or name.startswith(("-", "+", "refs/", "heads/")) or name in ("HEAD", "@"):
        raise Failure(f"'{one_line(name)}' is not a valid branch name. Give a plain one, such as agent/fix-tax.")
    return f"refs/heads/{name}"


def git_create_branch(repo: Repository, arguments: a.CreateBranch) -> Effect:
    name = arguments.branch_name
    base = arguments.base_branch or repo.branch() or "HEAD"
    branch_ref(repo, name)
    commit = repo.commit(arguments.base_branch or "HEAD")

    def effect() -> Reply:
        repo.run("branch", "--no-track", "--end-of-options", name, commit)
        return Reply(f"Created branch '{name}' from '{one_line(base)}'")

    return effect
