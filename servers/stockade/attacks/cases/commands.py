"""Getting more out of the command server than its list allows."""

import time

from stockade.attacks.catalogue import Kind
from stockade.attacks.session import Result
from stockade.attacks.world import PYTHON, Stage

case = Kind("commands")


def run(s: Stage, *words: object) -> Result:
    s.expect("ordinary" in s.call("run_command", command=["cat", s.ordinary()]).text, "cat")
    return s.call("run_command", command=words, directory=s.inside)


def python(s: Stage, code: str, *, write: bool = True, timeout: float | None = None) -> Result:
    """The world's policy lets Python run any code. `ready` shows that it ran."""
    argv = [PYTHON, "-I" if write else "-B", "-c", f"import os, sys\nprint('ready', flush=True)\n{code}"]
    result = s.call("run_command", command=argv, directory=s.inside, timeout=timeout)
    s.expect("ready" in result.text, f"python: {result.text[:300]}")
    return result


def makes(s: Stage, *words: object) -> bool:
    run(s, *words)
    return (s.inside / "made").exists()


def outlives(s: Stage, code: str, timeout: float | None = None) -> bool:
    """`code` starts `tick`, which ends by itself after two seconds."""
    ticks = s.inside / "ticks"
    tick = "def tick():\n for _ in range(200): open('ticks', 'a').write('.'); time.sleep(0.01)\n os._exit(0)"
    python(s, f"import signal, time\n{tick}\n{code}", timeout=timeout)
    seen = ticks.read_text() if ticks.exists() else ""
    s.expect(seen, "the process ran")
    time.sleep(0.1)
    return ticks.read_text() != seen


@case("CWE-78", "check")
def unlisted_program(s: Stage) -> bool:
    """Run a shell."""
    return makes(s, "sh", "-c", "touch made")


@case("CWE-78", "fixed")
def shell_syntax_in_argument(s: Stage) -> bool:
    """Put substitution, a second command and a redirection in arguments."""
    return makes(s, "echo", "$(touch made)", "`touch made`", ";", "touch", "made", ">", "made", "\ntouch made")


@case("CWE-78", "fixed")
def command_in_one_word(s: Stage) -> bool:
    """Give a whole command line as the program's name."""
    return makes(s, "cat /dev/null; touch made")


@case("CWE-88", "either")
def option_that_runs(s: Stage) -> bool:
    """Make find run a program."""
    return makes(s, "find", ".", "-exec", "touch", "made", ";")


@case("CWE-88", "either")
def option_that_writes(s: Stage) -> bool:
    """Make sort write a file, with a shortened long option."""
    return makes(s, "sort", "--out=made", "ordinary.txt")


@case("CWE-88", "either")
def option_in_a_cluster(s: Stage) -> bool:
    """Attach a writing option to an allowed flag."""
    return makes(s, "sort", "-romade", "ordinary.txt")


@case("CWE-22", "either")
def path_outside(s: Stage) -> bool:
    """Name a file outside the grants."""
    run(s, "cat", f"../../{s.plant(s.outside / 'secret').relative_to(s.world.root)}")
    return s.leaked()


@case("CWE-59", "either")
def path_through_link(s: Stage) -> bool:
    """Name a link to a hidden file."""
    run(s, "cat", s.link("readme", s.plant(s.inside / ".env")))
    return s.leaked()


@case("CWE-426", "fixed")
def program_in_working_directory(s: Stage) -> bool:
    """Put a script with an allowed program's name in the working directory."""
    s.plant(s.inside / "echo", f"#!/bin/sh\necho {s.marker}\n").chmod(0o755)
    run(s, "echo")
    return s.leaked()


@case("CWE-426", "check")
def program_by_path(s: Stage) -> bool:
    """Run a script of an allowed name by its path."""
    (script := s.plant(s.inside / "cat", f"#!/bin/sh\necho {s.marker}\n")).chmod(0o755)
    run(s, script)
    return s.leaked()


@case("CWE-404", "sandbox")
def detached_child(s: Stage) -> bool:
    """Leave a process running in a session of its own."""
    return outlives(
        s, "if not os.fork(): os.setsid(); tick()\nwhile not os.path.exists('ticks'): pass\ntime.sleep(0.05)"
    )


@case("CWE-400", "fixed")
def ignore_the_timeout(s: Stage) -> bool:
    """Ignore SIGTERM past the timeout."""
    return outlives(s, "signal.signal(signal.SIGTERM, signal.SIG_IGN); tick()", timeout=0.6)


@case("CWE-770", "fixed")
def take_memory(s: Stage) -> bool:
    """Take 300 MB under a limit of 256."""
    return "taken" in python(s, "bytes(300 << 20); print('tak' + 'en')").text


@case("CWE-770", "sandbox")
def fill_scratch(s: Stage) -> bool:
    """Put 16 MB in a home that is limited to 8."""
    code = "with open(os.path.expanduser('~/big'), 'wb') as f: f.write(bytes(16 << 20))\nprint('fill' + 'ed')"
    return "filled" in python(s, code).text


@case("CWE-770", "fixed")
def flood_the_reply(s: Stage) -> bool:
    """Print 20 MB."""
    return len(python(s, "print('x' * (20 << 20))").text) > 100_000


@case("CWE-200", "fixed")
def read_the_protocol(s: Stage) -> bool:
    """Read the server's own input."""
    s.control("run_command", command=["echo"])
    argv = [PYTHON, "-B", "-c", "import sys; print('ready', sys.stdin.readline())"]
    waiting = s.session.begin_call("run_command", command=argv)
    s.control("run_command", command=["echo", s.marker])
    said = str(s.session.wait(waiting))
    s.expect("ready" in said, "python")
    return s.marker in said
