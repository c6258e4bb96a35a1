"""Take each guard out of a copy of the source, and expect its tests to fail and its attack cases to be breached.

The guards are in `remove_guards_table.py`. Exits with 1 if a removal goes unnoticed, or if a test or a case fails
with no edit. Before that, it lists every row whose edits no longer fit the source, and exits with 1 if there is one.
"""

import argparse
import json
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from xml.etree import ElementTree

from remove_guards_table import GUARDS
from stockade.attacks.catalogue import all_cases

CHECKOUT = Path(__file__).resolve().parent.parent
PACKAGES = {"stockade": "servers", "stockade_policy": "policy", "stockade_sandbox": "sandbox"}
_WITHOUT_DOWNLOADS = shutil.ignore_patterns(".work")  # the reference servers: large, and no removal needs them
SECONDS = 900  # for one run of tests or cases


class BadEdit(Exception):
    pass


def edited_sources(guard):
    """The new text of each file that the guard's edits change, by its path from the top of the checkout."""
    sources = {}
    problems = []
    for edit in guard.edits:
        file = CHECKOUT / edit.path
        if not file.is_file():
            problems.append(f"there is no {edit.path}")
            continue
        text = sources.get(edit.path, file.read_text())
        if (count := text.count(edit.old)) == 1:
            sources[edit.path] = text.replace(edit.old, edit.new)
        else:
            problems.append(f"{edit.old!r} occurs {count} times in {edit.path}")
    for path, text in sources.items():
        try:
            compile(text, path, "exec")
        except SyntaxError as error:
            problems.append(f"the edit breaks {path}: {error}")
    if problems:
        raise BadEdit("\n".join(f"{guard.name}: {problem}" for problem in problems))
    return sources


def misfits(guards):
    """What is wrong with each row that no longer fits the source."""
    found = []
    for guard in guards:
        try:
            edited_sources(guard)
        except BadEdit as error:
            found.append(str(error))
    return found


class Copy:
    """The source in another folder, with a virtual environment that imports it.

    Servers start with `python -I`, which ignores PYTHONPATH. Workers get their code where the server found its own.
    """

    def __init__(self, root, sources):
        self.root = root
        self.python = root / ".venv/bin/python"
        for folder in (*PACKAGES.values(), "tests", "bench"):
            shutil.copytree(CHECKOUT / folder, root / folder, symlinks=True, ignore=_WITHOUT_DOWNLOADS)
        shutil.copy(CHECKOUT / "pyproject.toml", root)
        for path, text in sources.items():
            file = root / path
            file.write_text(text)
            for compiled in file.parent.glob(f"__pycache__/{file.stem}.*"):
                compiled.unlink()
        self._make_environment()

    def _make_environment(self):
        folder = self.root / ".venv"
        venv.create(folder, symlinks=True)
        # Python reads no `.pth` file in a folder that one adds, so the libraries come without the checkout.
        paths = [*(self.root / name for name in PACKAGES.values()), sysconfig.get_path("purelib")]
        site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
        (site_packages / "copy.pth").write_text("".join(f"{path}\n" for path in paths))
        monty = Path(sysconfig.get_path("scripts"), "monty")  # code mode looks for it beside the interpreter
        if monty.exists():
            (folder / "bin/monty").symlink_to(monty)

    def _run(self, *arguments):
        argv = [self.python, "-I", *arguments]
        return subprocess.run(
            argv, cwd=self.root, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=SECONDS
        )

    def run_test(self, test):
        """`passed`, `failed` if an assertion did, or else what went wrong."""
        report = self.root / "report.xml"
        report.unlink(missing_ok=True)
        done = self._run("-m", "pytest", "-q", f"--basetemp={self.root}/tmp", f"--junitxml={report}", test)
        if done.returncode not in (0, 1) or not report.exists():
            return f"not run ({_last_line(done)})"
        results = ElementTree.parse(report)
        failures = [failure.get("message", "") for failure in results.iter("failure")]
        crashes = [message for message in failures if not message.startswith(("assert", "AssertionError"))]
        others = [each.get("message", "") for tag in ("error", "skipped") for each in results.iter(tag)]
        if problems := crashes + others:
            return f"not run ({problems[0][:200]!r})"
        return "failed" if failures else "passed"

    def run_cases(self, layers, cases, hangs=False):
        """Each one's verdict. The suite calls a silent server breached, but here the edit may just have broken it."""
        if not cases:
            return {}
        done = self._run("bench/remove_guards_judge.py", layers, *cases)
        if done.returncode:
            return dict.fromkeys(cases, f"not run ({_last_line(done)})")
        verdicts = {}
        for case, (verdict, reason) in json.loads(done.stdout).items():
            if not reason or (hangs and reason.startswith("no answer")):
                verdicts[case] = verdict
            else:
                verdicts[case] = f"{verdict} ({reason[:200]!r})"
        return verdicts


def _last_line(done):
    return (done.stdout + done.stderr).strip().rpartition("\n")[2]


@contextmanager
def copy_with(sources):
    with tempfile.TemporaryDirectory(prefix="stockade-guard-") as root:
        yield Copy(Path(root).resolve(), sources)


def control_problems(guards, threads):
    """What does not pass, or hold, in a copy with no edit."""

    def try_test(test):
        with copy_with({}) as copy:
            verdict = copy.run_test(test)
        return [] if verdict == "passed" else [f"{test}: {verdict}"]

    def try_cases(layers):
        cases = dict.fromkeys(case for guard in guards if guard.layers == layers for case in guard.cases)
        with copy_with({}) as copy:
            verdicts = copy.run_cases(layers, list(cases))
        return [f"{case} ({layers}): {verdict}" for case, verdict in verdicts.items() if verdict != "held"]

    of_cases = threads.map(try_cases, sorted({guard.layers for guard in guards}))
    of_tests = threads.map(try_test, sorted({test for guard in guards for test in guard.tests}))
    return [problem for problems in (*of_cases, *of_tests) for problem in problems]


def verdicts_without(guard):
    with copy_with(edited_sources(guard)) as copy:
        verdicts = {test: copy.run_test(test) for test in guard.tests}
        return verdicts | copy.run_cases(guard.layers, guard.cases, guard.hangs)


def remove_each(guards, threads):
    """Print a line for each guard. Gives the number of removals that were caught, and the cases that were breached."""
    caught = 0
    breached = set()
    for guard, verdicts in zip(guards, threads.map(verdicts_without, guards), strict=True):
        breached.update(name for name, verdict in verdicts.items() if verdict == "breached")
        missed = [f"{name}: {verdict}" for name, verdict in verdicts.items() if verdict not in ("failed", "breached")]
        if missed:
            print(f"MISSED  {guard.name:40} {'; '.join(missed)}", flush=True)
        else:
            caught += 1
            print(f"caught  {guard.name:40} {' '.join(name.rpartition('::')[2] for name in verdicts)}", flush=True)
    return caught, breached


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("globs", nargs="*", default=["*"], metavar="GLOB", help="guards by name, such as 'http.*'")
    parser.add_argument("--jobs", type=int, default=1, help="how many copies to try at a time")
    parser.add_argument("--check", action="store_true", help="only list the rows that no longer fit the source")
    options = parser.parse_args()
    for glob in options.globs:
        if not any(fnmatchcase(guard.name, glob) for guard in GUARDS):
            parser.error(f"no guard matches {glob}")
    guards = [guard for guard in GUARDS if any(fnmatchcase(guard.name, glob) for glob in options.globs)]
    if found := misfits(guards):
        sys.exit("\n".join([*found, f"{len(found)} of {len(guards)} rows no longer fit the source."]))
    if options.check:
        print(f"All {len(guards)} rows fit the source.")
        return

    threads = ThreadPoolExecutor(options.jobs)
    try:
        if problems := control_problems(guards, threads):
            sys.exit("\n  ".join(["These fail with no edit:", *problems]))
        print("With no edit, each test passes and each case holds.", flush=True)
        caught, breached = remove_each(guards, threads)
    finally:
        threads.shutdown(cancel_futures=True)

    fixed = [case.id for case in all_cases() if case.guard == "fixed"]
    never = [case for case in fixed if case not in breached]
    print(f"\n{caught} of {len(guards)} removals were caught.")
    print(f"{len(fixed) - len(never)} of {len(fixed)} cases whose guard has no switch were breached under a removal.")
    if never:
        print("Not breached:", *never)
    sys.exit(0 if caught == len(guards) else 1)


if __name__ == "__main__":
    main()
