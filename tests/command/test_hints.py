"""Each hint is followed, and the call then passes."""

import json
import os
import subprocess
import sys

from hypothesis import given
from hypothesis import strategies as st

from stockade.attacks.listener import Listener
from stockade.programs.hints import HINTS
from stockade.programs.terminal_output import without_escapes, without_progress
from stockade_sandbox.exec_shim import has_landlock
from support import REFUSING_BWRAP, bwrap_that, git, plant, write_policy

SECTIONS = {"files", "limits"}
RENAME = "perl -e 'rename q(%s), q(moved) or die $!'"
THREADS = "import threading as t, time; [t.Thread(target=time.sleep, args=[0.2]).start() for _ in range(30)]"
SANITIZED = "echo 'int main() {}' | gcc -fsanitize=address -x c - -o /tmp/a && /tmp/a"

# A script that fails under the first keys, and the keys that the hint asks for. ROOT is the test's folder.
CASES = {
    "git": ("git status", {}, {"git": "filtered"}),
    "network": ("bash -c 'echo > /dev/tcp/localhost/PORT'", {}, {"network": ["localhost:PORT"]}),
    "offline": (
        "npm dist-tag ls a --cache /tmp/npm --registry http://localhost:PORT --offline=$OFFLINE --fetch-retries=0",
        {"env": {"OFFLINE": "true"}},
        {"env": {"OFFLINE": "false"}, "network": ["localhost:PORT"]},
    ),
    "sanitizer": (SANITIZED, {}, {"memory": "200TB", "env": {"ASAN_OPTIONS": "detect_leaks=0"}}),
    "memory": ("PYTHON -c 'bytes(100 << 20)'", {"memory": "64MB"}, {"memory": "1GB"}),
    "threads": (f"PYTHON -c '{THREADS}'", {"memory": "64MB"}, {"memory": "4GB"}),
    "scratch": ("head -c 3000000 /dev/zero > /tmp/big", {"scratch": "1MB"}, {"scratch": "8MB"}),
    "sockets": (
        "PYTHON -c 'import socket; socket.socket(socket.AF_UNIX)'",
        {"write": True},
        {"unix_sockets": True},
    ),
    "path": ("tool", {}, {"path": ["ROOT/tools"]}),
    "read": ("./linked", {}, {"read": ["ROOT/tools"]}),
    "read-only": ("touch ROOT/tools/cached", {"read": ["ROOT/tools"]}, {"stores": ["ROOT/tools"]}),
    "protected": ("touch generated/a", {"write": True}, {"unprotect": ["generated"]}),
    "pinned": (RENAME % "app", {"write": True}, {"files": {"except": ["app/.env"]}}),
    "size": ("truncate -s 20M big", {"scratch": "1MB"}, {"limits": {"layer_bytes": "1GB"}}),
    "reveal": ("cat .env", {}, {"reveal": [".env"]}),
    "write": ("touch new", {}, {"write": True}),
    "owner": ("echo >> foreign", {"write": "staged"}, {"write": True}),
}


def test_every_hint_has_a_case():
    assert set(CASES) == {*HINTS, "reveal"}


def test_each_hint_mends_the_failure(start, project, tmp_path):
    git(plant(project, {"app/.env": "", "plain/a": "", "generated/a": "", "foreign": ""}), "init")
    plant(tmp_path, {"tools/tool": "#!/bin/sh\n", "a.c": "int main() {}"})
    for path in (tmp_path / "tools/tool", project / "foreign"):
        path.chmod(0o777)
    for words in ("-shared -o tools/liba.so a.c", f"-o project/linked a.c -Wl,--no-as-needed {tmp_path}/tools/liba.so"):
        subprocess.run(["gcc", *words.split()], cwd=tmp_path, check=True)
    cases = dict(CASES)
    if os.geteuid() == 0:
        os.chown(project / "foreign", 1234, 1234)
    else:  # only root can give a file away
        del cases["owner"]
    if has_landlock():  # the program's own sockets then always work
        del cases["sockets"]

    with Listener() as listener:
        listener.reply = b'HTTP/1.0 200 OK\r\n\r\n{"latest": "1.0.0"}'

        def filled(value):
            text = json.dumps(value).replace("ROOT", str(tmp_path)).replace("PORT", str(listener.port))
            return json.loads(text.replace("PYTHON", sys.executable))

        def rule(keys):
            own = {key: value for key, value in filled(keys).items() if key not in SECTIONS}
            return own | {"arguments": "any", "read": [sys.base_prefix, sys.prefix, *own.get("read", [])]}

        programs = {f"env CASE={name}": rule(failing) for name, (_, failing, _) in cases.items()}
        mended = {f"env CASE={name}": rule(failing | mending) for name, (_, failing, mending) in cases.items()}

        def serve(programs, files=None, limits=None, bwrap=""):
            files = {"write": [project], "protect": ["generated"], **(files or {})}
            keys = {"files": files, "limits": limits or {"layer_bytes": "10MB"}, "command": {"programs": programs}}
            folder = plant(tmp_path / os.urandom(4).hex(), {"x": ""})
            return start("command", "--policy", write_policy(folder, **keys), env=bwrap_that(folder, bwrap))

        before = serve(programs)
        after = serve(mended)
        for name, (script, _, mending) in cases.items():
            command = ["env", f"CASE={name}", "sh", "-c", filled(script)]
            advice = HINTS[name].advice if name in HINTS else "RULE.reveal"
            assert all(key in advice for key in mending), name
            session = serve(programs, limits={"layer_bytes": 1}, bwrap=REFUSING_BWRAP) if name == "write" else before
            failed = session.call("run_command", command=command)
            assert advice.replace("RULE", f"command.programs.env CASE={name}") in failed.notice, (name, failed.blocks)
            session = serve(mended, **mending) if mending.keys() & SECTIONS else after
            passed = session.call("run_command", command=command)
            assert passed.text.startswith("Exit code: 0"), (name, passed.blocks)


def test_an_ordinary_failure_gets_no_hint(serve):
    failed = serve({"sh": {"arguments": "any"}}).run("sh", "-c", "echo '1 failed (setup 0ms, environment 0ms)'; false")
    assert failed.text.startswith("Exit code: 1") and not failed.notice


def test_colours_and_progress_are_left_out(serve):
    session = serve({"cat": {}})
    dots = "".join(f"{'.' * 72} [{percent:3}%]\n" for percent in range(100))
    noisy = f"\x1b[1;31mred\x1b[0m \x1b]8;;http://x\x1b\\link\x1b]8;;\x07\n{dots}{'.' * 30}F\n{'.' * 22_000}\n"
    result = session.run("cat", stdin=noisy + "".join(f"\r{percent}%" for percent in range(101)))
    assert result.text.split("\n")[2:] == [
        "red link",
        f"{'.' * 72} [  0%]",
        "[... 98 more lines of progress ...]",
        f"{'.' * 72} [ 99%]",
        f"{'.' * 30}F",
        "[... 22000 dots ...]",
        "[... 101 updates of this line ...] 100%",
    ]
    assert "read_result" in result.notice


@given(st.text("\x1b[]0;m\x07\\.\r\na", max_size=40))
def test_no_escape_is_left_and_ordinary_text_is_kept(text):
    assert "\x1b" not in without_escapes(text)
    plain = text.replace("\x1b", "").replace("\r", "").replace("\n", "\r\n")
    assert without_progress(without_escapes(plain)) == plain
