"""What the benchmarks share: the reference servers, a client, and the memory of a server."""

import fcntl
import json
import os
import subprocess
import sys
from pathlib import Path

from stockade.attacks.session import Session

WORK = Path(os.environ.get("STOCKADE_BENCH_CACHE") or Path(__file__).parent / ".work")
USER_ENV = dict(os.environ)  # taken before the tests get a home of their own: it leads to caches and settings
STOCKADE = [sys.executable, "-I", "-m", "stockade"]


def install_once(folder, *commands):
    """Tests run side by side, and may want the same package."""
    folder.mkdir(parents=True, exist_ok=True)
    with open(f"{folder}.installed", "a+") as stamp:
        fcntl.flock(stamp, fcntl.LOCK_EX)
        if not os.fstat(stamp.fileno()).st_size:
            for command in commands:
                subprocess.run(command, check=True, env=USER_ENV)
            stamp.write("yes")


def node_package(package, version, scope="@modelcontextprotocol"):
    folder, name = WORK / f"{package}-{version}", f"{scope}/{package}"
    install_once(folder, ["npm", "install", "--silent", "--ignore-scripts", "--prefix", folder, f"{name}@{version}"])
    return folder / "node_modules" / name


def node_server(package, version):
    return ["node", str(node_package(package, version) / "dist/index.js")]


def python_server(package, version):
    folder, uv = WORK / f"{package}-{version}", [sys.executable, "-m", "uv", "-q"]
    install = ["pip", "install", "--compile-bytecode", "--python", folder, f"{package}=={version}"]
    install_once(folder, [*uv, "venv", "--clear", "--python", sys.executable, folder], [*uv, *install])
    return [str(folder / "bin" / package)]


def git(folder, *words):
    identity = ["-c", "user.name=Bench", "-c", "user.email=bench@example.invalid"]
    subprocess.run(["git", *identity, *words], cwd=folder, check=True, capture_output=True)


def connect(argv, env=None):
    session = Session([str(part) for part in argv], env)
    session.timeout = 120
    session.initialize()
    return session


def ours(server, folder, limits=None, **keys):
    """Our server with the sandbox and the audit log on. Only the rate limit is lifted."""
    limits = {"calls_per_minute": 10**8, **(limits or {})}
    policy = folder / f"policy-{len(list(folder.glob('policy-*')))}.yaml"
    policy.write_text(
        json.dumps({"version": 1, "audit": {"path": "audit.jsonl"}, "limits": limits, **keys}, default=str)
    )
    return [*STOCKADE, server, "--policy", policy]


def report(work, figure, target, detail="", unit=""):
    verdict = "met" if figure <= target else "MISSED"
    print(f"{work:<44} {figure:8.2f}{unit:<3} target {target:<5g} {verdict:<7}{detail}", flush=True)


def family(pid):
    children = [c for task in Path(f"/proc/{pid}/task").iterdir() for c in (task / "children").read_text().split()]
    return [pid, *(below for child in children for below in family(child))]


def megabytes(session):
    """The sum over all its processes of each one's peak, so shared pages count more than once."""
    statuses = (Path(f"/proc/{pid}/status").read_text() for pid in family(session.process.pid))
    return sum(int(status.partition("VmHWM:")[2].split()[0]) for status in statuses) / 1024
