"""Root passes every check of a mode, so the test gives up root before it starts."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

NOBODY = 65534
_WHERE = "import json, sys; print(json.dumps([sys.prefix, sys.base_prefix, *sys.path]))"


def leave_root(stockade):
    """If this is root, run the same command again as `nobody`."""
    if os.geteuid() != 0:
        return
    needed = {str(Path(__file__).resolve().parents[2]), *installation_of(sys.executable)}
    program = Path(shutil.which(stockade[0]) or stockade[0])
    if (program.parent / "python").exists():
        needed |= installation_of(program.parent / "python")
    drop = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups", "--inh-caps=-all"]
    argv = [*view_with(needed), "--chdir", "/", *drop, sys.executable, os.path.abspath(sys.argv[0]), *sys.argv[1:]]
    # The last one wins, and this one does not depend on the working directory.
    argv += ["--stockade", shlex.join(stockade)]
    os.execvpe(argv[0], argv, {"PATH": os.environ["PATH"], "LANG": "C.UTF-8"})


def installation_of(python):
    found = subprocess.run([python, "-I", "-c", _WHERE], check=True, capture_output=True)
    return {path for path in json.loads(found.stdout) if os.path.isdir(path)}


def view_with(paths):
    """The whole machine, in which a closed folder above one of the paths is replaced by one that holds only those."""
    view = ["bwrap", "--dev-bind", "/", "/", "--die-with-parent"]
    replaced = set()
    for path in sorted(paths):
        closed = next((parent for parent in reversed(Path(path).parents) if not parent.stat().st_mode & 0o001), None)
        if closed is None:
            continue
        if closed not in replaced:
            view += ["--tmpfs", str(closed)]
            replaced.add(closed)
        view += ["--dir", os.path.dirname(path), "--ro-bind", path, path]
    return view
