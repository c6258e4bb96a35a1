"""The git server against the reference one."""

import tempfile
from pathlib import Path

from harness import calling, compare, connect, copy_stdlib, git, make_repository, megabytes, ours, python_server, report


def main(folder):
    copy_stdlib(tree := folder / "tree")
    make_repository(tree)
    reference = [*python_server("mcp-server-git", "2026.10.19"), "-r", tree]
    with connect(ours("git", folder, files={"write": [tree]})) as mine, connect(reference) as theirs:
        for tool, arguments, target in [
            ("git_status", {}, 1.0),
            ("git_diff_unstaged", {}, 1.0),
            ("git_log", {"max_count": 20}, 0.5),
            ("git_show", {"revision": "HEAD"}, 0.5),
        ]:
            compare(tool, *(calling(s, tool, repo_path=tree, **arguments) for s in (mine, theirs)), 200, target)

        before = megabytes(mine)
        for number in range(100):
            (tree / f"big{number}.txt").write_text(f"line {number:03} of a very large change.\n" * 32768)
        git(tree, "add", ".")
        calling(mine, "git_diff_staged", repo_path=tree)()
        report("memory that a 100 MB diff adds", megabytes(mine) - before, 5, f"to {before:.0f} MB", " MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch).resolve())
