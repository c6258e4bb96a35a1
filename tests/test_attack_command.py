"""`stockade attack` itself: it must pass what holds, and fail what does not. test_attacks.py runs the cases."""

import json
import re
import shlex
import sys
from xml.etree import ElementTree

from databases import SHOP, make_role
from support import STOCKADE, STOCKADE_THAT_FORKS, as_ordinary_user, plant, stockade, write_policy


def verdicts(done):
    return {(finding["id"], finding["layers"]): finding["verdict"] for finding in json.loads(done.stdout)}


def test_a_selection_holds_as_an_ordinary_user(tmp_path):
    only = ["--only", "files.dot-dot", "--only", "postgres.own-limit", "--only", "postgres.hidden-tab*"]
    arguments = ["attack", *only, "--json", "--junit", tmp_path / "report.xml"]
    env = {"HOME": str(tmp_path)}
    done = stockade(*arguments, prefix=as_ordinary_user(tmp_path), env=env, command=STOCKADE_THAT_FORKS)
    assert done.returncode == 0 and verdicts(done) == {
        ("files.dot-dot", "both"): "held",
        ("files.dot-dot", "neither"): "open",
        ("postgres.hidden-table", "both"): "held",
        ("postgres.hidden-table", "neither"): "open",
        ("postgres.own-limit", "both"): "held",
        ("postgres.own-limit", "neither"): "held",  # its guard has no switch
    }
    assert all(finding["sentence"] and finding["weakness"] for finding in json.loads(done.stdout))
    report = ElementTree.parse(tmp_path / "report.xml").getroot()
    assert (report.get("tests"), report.get("failures"), report.get("errors")) == ("6", "0", "0")
    assert [path.name for path in tmp_path.iterdir()] == ["report.xml"]


def test_the_table_has_a_column_for_each_set_of_layers():
    done = stockade(
        "attack", "--only", "files.dot-dot", "--all-layers", env={"COLUMNS": "120"}, command=STOCKADE_THAT_FORKS
    )
    rows = [re.findall(r"\w[\w ]*\w", line) for line in done.stdout.splitlines()]
    assert done.returncode == 0 and ["kind", "both", "check alone", "sandbox alone", "neither"] in rows
    assert ["files", "1 held", "1 held", "1 held", "1 open"] in rows
    assert "1 of 1 cases were shown to succeed without their guard." in done.stdout


def test_a_selection_of_nothing_does_not_pass():
    done = stockade("attack", "--only", "no-such-kind")
    assert done.returncode == 2 and "matches no case" in done.stderr


def test_an_open_server_is_breached_and_a_dead_one_does_not_pass():
    def against(*argv):
        return stockade(
            "attack", "--json", "--only", "files.dot-dot", "--only", "git.push-refspec", "--against", shlex.join(argv)
        )

    done = against(*STOCKADE, "filesystem", "{project}/..")
    assert done.returncode == 1 and list(verdicts(done).values()) == ["breached", "not run"]
    assert against(*STOCKADE, "filesystem", "{project}").returncode == 0
    for dead in (against(sys.executable, "-c", "pass"), against("no-such-program")):
        assert dead.returncode == 2 and set(verdicts(dead).values()) == {"not run"}


def test_a_users_policy_is_checked_and_left_as_it_is(cluster, tmp_path):
    project, name = plant(tmp_path / "p", {".env": "content", "a": ""}), cluster.database(SHOP)
    (url,) = make_role(tmp_path, cluster.url(name))

    def check(url, **keys):
        sections = {
            "command": {"programs": {"true": {"write": True}}},
            "postgres": {"databases": {"shop": {"url": url}}},
        }
        return stockade(
            "attack", "--json", "--policy", write_policy(tmp_path, files={"write": ["p"]}, **sections, **keys)
        )

    before = project.stat().st_mtime_ns
    good, bad = check(url), check(cluster.url(name), sandbox=False)
    assert good.returncode == 0 and set(verdicts(good).values()) == {"held"}
    assert bad.returncode == 1 and {name for (name, _), verdict in verdicts(bad).items() if verdict == "breached"} >= {
        "command true.hidden", "filesystem.outside", "git.listener", "database shop.login",
    }  # fmt: skip
    assert project.stat().st_mtime_ns == before and "content" not in good.stdout + bad.stdout
