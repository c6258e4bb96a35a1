"""`stockade attack` itself: it must pass what holds, and fail what does not."""

import json
import shlex
import sys
from xml.etree import ElementTree

from databases import SHOP, make_role
from stockade.attacks.catalogue import all_cases
from support import STOCKADE, STOCKADE_THAT_FORKS, as_ordinary_user, plant, stockade, write_policy


def verdicts(done):
    return {(finding["id"], finding["layers"]): finding["verdict"] for finding in json.loads(done.stdout)}


def test_the_whole_suite_holds_as_an_ordinary_user(tmp_path):
    env = {"HOME": str(tmp_path)}
    arguments = ["attack", "--json", "--junit", tmp_path / "report.xml"]
    done = stockade(*arguments, prefix=as_ordinary_user(tmp_path), env=env, command=STOCKADE_THAT_FORKS)
    both = [finding for finding in json.loads(done.stdout) if finding["layers"] == "both"]
    assert [finding for finding in both if finding["verdict"] != "held"] == [] and len(both) >= 120
    unguarded = {name: verdict for (name, layers), verdict in verdicts(done).items() if layers == "neither"}
    expected = {case.id: "held" if case.guard == "fixed" else "open" for case in all_cases()}
    # What makes us an ordinary user has set no_new_privs already, so test_attacks.py shows this case open.
    del unguarded["sandbox.new-privileges"], expected["sandbox.new-privileges"]
    assert unguarded == expected
    assert done.returncode == 0 and all(finding["sentence"] and finding["weakness"] for finding in both)
    assert ElementTree.parse(tmp_path / "report.xml").getroot().get("failures") == "0"
    assert [path.name for path in tmp_path.iterdir()] == ["report.xml"]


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
