"""The filesystem server against the reference one. Needs Node.js and ripgrep."""

import subprocess
import sys
import tempfile
from pathlib import Path

from harness import by_turns, calling, compare, connect, copy_stdlib, megabytes, node_server, ours, report


def main(folder):
    tree = folder / "tree"
    files = copy_stdlib(tree)
    (tree / "small.txt").write_text("0123456789" * 300)
    (tree / "wide").mkdir()
    for number in range(200):
        (tree / f"wide/file{number}.txt").touch()
    command = ours("filesystem", folder, files={"write": [tree]})
    uncapped = ours("filesystem", folder, {"output_chars": 10**7}, files={"write": [tree]})
    reference = [*node_server("server-filesystem", "2026.8.31"), tree]

    with connect(command) as mine, connect(uncapped) as roomy, connect(reference) as theirs:
        for work, session, tool, arguments, rounds, target in [
            ("read_text_file, 3 kB", mine, "read_text_file", {"path": tree / "small.txt"}, 2000, 0.8),
            ("list_directory, 200 entries", mine, "list_directory", {"path": tree / "wide"}, 2000, 1.0),
            (f"search_files, {files} files", mine, "search_files", {"path": tree, "pattern": "**/*util*"}, 15, 0.1),
            ("directory_tree, cap lifted", roomy, "directory_tree", {"path": tree}, 30, 0.4),
        ]:
            compare(work, calling(session, tool, **arguments), calling(theirs, tool, **arguments), rounds, target)

        for pattern in ("getaddrinfo", r"def \w+_timeout\("):
            compare(
                f"search_text over ripgrep, {pattern}",
                calling(mine, "search_text", path=tree, pattern=pattern),
                lambda pattern=pattern: subprocess.run(["rg", "-n", pattern, tree], capture_output=True, check=True),
                20,
                5,
            )

        with open(tree / "big.log", "wb") as log:
            for _ in range(2048):
                log.write(b"a line of 32 bytes in a big log\n" * 32768)
        for arguments in ({}, {"tail": 10}, {"offset": 60_000_000}):
            calling(mine, "read_text_file", path="big.log", **arguments)()
        calling(mine, "search_text", path="big.log", pattern="absent")()
        report("memory, after all that and a 2 GB file", megabytes(mine), 120, unit=" MB")

    sessions = []

    def first_reply():
        sessions.append(connect(command))
        calling(sessions[-1], "read_text_file", path="small.txt")()

    def bare_import():
        subprocess.run([sys.executable, "-I", "-c", "import mcp, os; os._exit(0)"], check=True)

    mine, bare = by_turns(first_reply, bare_import, 10)
    report("first reply, after a bare SDK import", mine - bare, 200, f"{mine:.0f} ms less {bare:.0f} ms", " ms")
    for session in sessions:
        session.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch).resolve())
