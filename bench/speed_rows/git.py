"""The git server."""

from dataclasses import replace

from speed_rows.model.row import ONCE, SLOW, Row, at_both_paces, only_stockade
from speed_rows.model.servers import REFERENCE_GIT, Serve
from speed_rows.model.works import Memory, Program, sum_of_peaks
from speed_rows.model.worlds import REPOSITORY, REPOSITORY_OF_20000, add_modules, edit

OURS = Serve(
    files={"write": ["$tree", "$root/trees"]},
    git={"remotes": [{"url": "$root/remote.git", "push": ["work"]}]},
)
REMOTE = "$root/remote.git"


def git(words, **options):
    return Program("git", *words.split(), label="git", **options)


def row(name, peer=None, arguments=None, world=REPOSITORY, **options):
    """The row's name starts with its tool's. With no peer, that is the same call to the reference."""
    tool, arguments = name.partition(":")[0], {"repo_path": "$tree", **(arguments or {})}
    return Row(name, world, OURS.call(tool, **arguments), peer or REFERENCE_GIT.call(tool, **arguments), **options)


def commit_on(branch, parent, path="new$number.txt", folder="$tree"):
    """A commit that writes one file, made without the work tree."""
    header = f"commit refs/heads/{branch}\ncommitter Bench <bench@example.invalid> 1700000000 +0000\n"
    stream = f"{header}data <<END\nOther $number\nEND\nfrom {parent}\nM 644 inline {path}\ndata <<END\n# $number\nEND\n"
    return git("fast-import --quiet --force", stdin=stream, folder=folder)


START_AFRESH = [
    git("checkout -qf -B work start"),
    git("stash clear"),
    git("update-ref refs/heads/work start", folder=REMOTE),
    git("update-ref refs/remotes/origin/work start"),
]
EDIT = edit("os.py")
STAGE = [EDIT, git("add os.py")]
COMMIT = [EDIT, git("commit -qm Mine os.py")]
TOPIC = commit_on("topic$number", "HEAD~1")
REMOTE_COMMIT = commit_on("work", "refs/heads/work^0", folder=REMOTE)


def change(name, peer=None, arguments=None, setup=(), **options):
    return at_both_paces(row(name, peer, arguments, setup=[*START_AFRESH, *setup], **options))


def large_change(*arguments, **options):
    """It takes so long that a pause makes no difference."""
    return replace(change(*arguments, **options)[0], pace=SLOW)


def edit_all_modules(side):
    for path in (side.tree / "modules").rglob("*.js"):
        path.write_text(f"// edit {side.number} of {path.name}\n")


def stage_100_megabytes(side):
    for number in range(100):
        (side.tree / f"big{number}.txt").write_text(f"line {number:03} of a very large change.\n" * 32768)
    git("add big*.txt")(side)


READS = [
    row("git_status"),
    row("git_diff_unstaged"),
    row("git_diff_staged"),
    row("git_diff", None, {"target": "HEAD~5"}),
    row("git_log", None, {"max_count": 20}, target=0.25),
    row("git_show", None, {"revision": "HEAD"}, target=0.25),
    row("git_branch", None, {"branch_type": "all"}),
    row("git_blame", git("blame abc.py"), {"path": "abc.py"}),
    row("git_tag:list", git("tag"), {"action": "list"}),
    row("git_stash:list", git("stash list"), {"action": "list"}),
    row("git_worktree:list", git("worktree list"), {"action": "list"}),
    row("git_status:after_edit", prepare=[EDIT]),
]
CHANGES = [
    *change("git_add", None, {"files": ["os.py"]}, prepare=[EDIT], target=1.5),
    *change("git_commit", None, {"message": "Change $number"}, prepare=STAGE, target=0.5),
    *change("git_reset", prepare=STAGE),
    *change("git_create_branch", None, {"branch_name": "new$number"}, target=2),
    *change(
        "git_checkout",
        None,
        {"branch_name": "next$number"},
        prepare=[commit_on("next$number", "HEAD", "this.py")],
        target=2.5,
    ),
    *change(
        "git_delete_branch",
        git("branch -D doomed$number"),
        {"branch_name": "doomed$number"},
        prepare=[git("branch doomed$number")],
    ),
    *change("git_tag", git("tag v$number"), {"action": "create", "name": "v$number"}),
    *change("git_stash", git("stash push"), {"action": "push"}, prepare=[EDIT], target=3),
    *change("git_stash:pop", git("stash pop"), {"action": "pop"}, prepare=[EDIT, git("stash push")], target=3),
    *change("git_merge", git("merge --no-edit topic$number"), {"branch": "topic$number"}, prepare=[TOPIC], target=3),
    *change("git_rebase", git("rebase topic$number"), {"onto": "topic$number"}, COMMIT, prepare=[TOPIC], target=3),
    *change("git_cherry_pick", git("cherry-pick topic$number"), {"revision": "topic$number"}, prepare=[TOPIC]),
    *change("git_revert", git("revert --no-edit HEAD"), {"revision": "HEAD"}, COMMIT),
    *change(
        "git_sequence",
        git("cherry-pick --abort"),
        {"action": "abort"},
        [*COMMIT, commit_on("clash", "HEAD~1", "os.py")],
        prepare=[git("cherry-pick clash", exit_code=1)],
    ),
    *change("git_restore", git("restore os.py"), {"paths": ["os.py"]}, prepare=[EDIT]),
    *change("git_fetch", git("fetch origin"), {"remote": "origin"}, prepare=[REMOTE_COMMIT]),
    *change("git_pull", git("pull --ff-only origin work"), {"remote": "origin"}, prepare=[REMOTE_COMMIT]),
    *change("git_push", git("push origin work"), {"remote": "origin", "branch": "work"}, prepare=COMMIT, target=3),
]
LARGE_CHANGES = [
    large_change(
        "git_restore:folder",
        git("restore modules"),
        {"paths": ["modules"]},
        [add_modules("modules"), git("add modules"), git("commit -qm Modules")],
        prepare=[edit_all_modules],
    ),
    large_change(
        "git_worktree:remove",
        git("worktree remove $root/trees/doomed"),
        {"action": "remove", "path": "$root/trees/doomed"},
        prepare=[git("worktree add -b doomed$number $root/trees/doomed")],
    ),
    large_change(
        "git_worktree:add",
        git("worktree add -b tree$number $root/trees/$number"),
        {"action": "add", "path": "$root/trees/$number", "branch": "tree$number"},
    ),
]
DIFF_STAGED = OURS.call("git_diff_staged", repo_path="$tree")
ROWS = [
    *READS,
    *CHANGES,
    *LARGE_CHANGES,
    Row(
        "memory:big_diff",
        REPOSITORY,
        Memory(sum_of_peaks, DIFF_STAGED),
        Memory(sum_of_peaks, DIFF_STAGED),
        setup=[only_stockade(stage_100_megabytes)],
        pace=ONCE,
    ),
    row("git_status:after_edit_in_20000", world=REPOSITORY_OF_20000, prepare=[EDIT], target=0.5),
]
