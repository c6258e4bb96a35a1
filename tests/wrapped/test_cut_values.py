"""A script never takes a part of a value for the whole."""

import json
import re
from pathlib import Path

import pytest

from support import git, plant, write_policy

ORDERS = """
CREATE TABLE orders (id int PRIMARY KEY, total numeric);
INSERT INTO orders SELECT n, n FROM generate_series(1, 1000) n;
"""
WIDE = f"CREATE TABLE wide ({', '.join(f'column_with_a_long_name_{n} int' for n in range(100))});"
MANY = "".join(f"CREATE TABLE table_with_a_long_name_{n} ();" for n in range(80))
LINES = [f"line {n} é\f" if n % 7 else "" for n in range(1, 601)]
NAMES = [f"file_with_a_long_name_{n:03}" for n in range(150)]
SMALL = {"code": {"value_chars": 2000}}
ANY = {"arguments": "any"}


@pytest.fixture
def serve(start, tmp_path):
    (tmp_path / "p").mkdir()

    def serve(**keys):
        policy = write_policy(tmp_path, files={"write": ["p"]}, filesystem={}, tools={"mode": "code"}, **keys)
        session = start("serve", "--policy", policy)
        return lambda code: session.call("execute_code", code=code)

    return serve


def error_of(run, function, **arguments):
    result = run(f"try:\n    await {function}(**{arguments!r})\nexcept OverflowError as error:\n    print(error)")
    assert result.text.startswith(f"The value of {function} was cut"), (arguments, result.blocks)
    assert "output_chars" not in result.text
    return result.text


def follow(run, error, value, **arguments):
    """Run the loop that an error ends with."""
    loop = re.search(r"^(import re|\w+ = ).*", error, re.MULTILINE | re.DOTALL)[0]
    result = run(f"import json\narguments = {arguments!r}\n{loop}\njson.dumps({value})")
    assert not result.failed and "Cut" not in result.notice, result.blocks
    return json.loads(result.text)


def paged(run, function, value, **arguments):
    return follow(run, error_of(run, function, **arguments), value, **arguments)


def test_rows(serve, cluster, tmp_path):
    name = cluster.database(ORDERS)
    queries = {
        "every": {"sql": "select id from orders order by id"},
        "after": {"sql": "select id from orders where id > %(offset)s", "parameters": {"offset": "integer"}},
    }
    run = serve(postgres={"databases": {"shop": {"url": cluster.url(name, name), "queries": queries}}})
    result = run("rows = await query(sql='table orders')\nawait write_file(path='report.txt', content=str(len(rows)))")
    assert result.failed and "OverflowError" in result.text and "Cut after 200 rows" in result.text
    assert "max_rows" in result.text and not (tmp_path / "p/report.txt").exists()

    example = re.search(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/modes.md").read_text(), re.DOTALL)
    result = run(example[1])
    assert (tmp_path / "p/report.txt").read_text() == "500500.0" and not result.notice

    ids = "[row['id'] for row in rows]"
    assert paged(run, "query", ids, sql="select * from orders order by id") == list(range(1, 1001))
    assert paged(run, "every", ids) == list(range(1, 1001))
    assert "no pages" in error_of(run, "after", offset=0)
    page = run("len(await query(sql='table orders', offset=0))")
    assert page.text == "200" and "Cut after 200 rows" in page.notice
    assert run("len(await query(sql='table orders limit 200'))").blocks == ["200"]


def test_the_other_database_tools(serve, cluster):
    name = cluster.database(ORDERS + WIDE + MANY)
    url = cluster.url(name, name)
    writes = {"url": url, "tables": ["orders"], "max_affected_rows": 1000}
    run = serve(postgres={"databases": {"shop": {"url": url, "writes": writes, "enforce": "statement"}}}, limits=SMALL)
    assert paged(run, "list_tables", "[len(lines), len(set(lines))]") == [82, 82]
    assert paged(run, "query", "len(rows)", sql="select * from orders order by id") == 1000
    error_of(run, "describe_table", table="wide")
    assert "itself ran" in error_of(run, "execute", sql="update orders set total = 0 where id > 0 returning *")
    assert cluster.sql("select sum(total) from orders", name) == [(0,)]


def test_files(serve, tmp_path):
    files = {"lines": "\n".join(LINES), "long": "a\n" + "é" * 5000, "small/a/b/c": "", "edited": "old\n" * 900}
    plant(tmp_path / "p", files | {f"deep/many/{name}": "" for name in NAMES})
    plant(tmp_path / "p", {f"small/node_modules/x/{name}.js": "" for name in NAMES})
    run = serve(limits=SMALL)
    assert paged(run, "read_text_file", "lines", path="lines") == LINES
    assert follow(run, error_of(run, "read_file", path="long", offset=1), "text", path="long") == files["long"]
    error_of(run, "read_text_file", path="lines", head=500)
    error_of(run, "read_text_file", path="lines", tail=500)
    error_of(run, "read_multiple_files", paths=["lines", "small/a/b/c"])
    error_of(run, "read_multiple_files", paths=["small/a/b/c"] * 200)
    for function in ("list_directory", "list_directory_with_sizes", "directory_tree"):
        error_of(run, function, path="deep/many")
    error_of(run, "directory_tree", path="deep")
    error_of(run, "search_files", path="deep", pattern="**/file*")
    error_of(run, "search_text", path=".", pattern="line")
    edits = [{"oldText": "old", "newText": "new", "replaceAll": True}]
    assert "itself ran" in error_of(run, "edit_file", path="edited", edits=edits)
    assert (tmp_path / "p/edited").read_text() == "new\n" * 900
    for call in (
        "read_text_file(path='lines', head=5)",
        "directory_tree(path='deep', depth=1)",
        "directory_tree(path='small')",
        "search_files(path='small', pattern='**/*')",
    ):
        assert not run(f"await {call}").failed, call


def test_the_first_few_matches_in_an_ignored_folder(serve, tmp_path):
    plant(tmp_path / "p", {f"node_modules/x/{name}.js": "" for name in NAMES})
    assert "give it as path" in error_of(serve(), "search_files", path=".", pattern="**/*.js")


def test_git(serve, tmp_path):
    top = tmp_path / "p"
    plant(top, {"lines": "\n".join(LINES), "long": "x" * 5000} | {f"many/{name}": "" for name in NAMES})
    git(top, "init")
    git(top, "add", ".")
    for number in range(30):
        git(top, "commit", "--allow-empty", "-m", f"Change {number}\n\nCommit: {'0' * 40}")
    refs = [f"{kind}/{name}" for kind in ("heads", "tags") for name in NAMES]
    git(top, "update-ref", "--stdin", input="".join(f"create refs/{ref} HEAD\n" for ref in refs))
    plant(top, {"lines": "other"} | dict.fromkeys(NAMES, ""))
    run = serve(git={}, limits=SMALL)
    commits = paged(run, "git_log", "[commit[:40] for commit in commits]", repo_path=".", max_count=100)
    assert commits == git(top, "rev-list", "HEAD").split()
    assert paged(run, "git_show", "lines", repo_path=".", revision="HEAD:lines") == LINES
    assert paged(run, "git_show", "lines", repo_path=".", revision="HEAD:many") == NAMES
    blamed = paged(run, "git_blame", "[x.split(') ')[1] for x in lines]", repo_path=".", path="lines", revision="HEAD")
    assert blamed == LINES
    error_of(run, "git_show", repo_path=".", revision="HEAD:long", offset=0)
    error_of(run, "git_show", repo_path=".", revision="HEAD~29", offset=0)
    error_of(run, "git_blame", repo_path=".", path="long", start_line=1)
    error_of(run, "git_diff_unstaged", repo_path=".")
    error_of(run, "git_status", repo_path=".")
    error_of(run, "git_tag", repo_path=".", action="list")
    error_of(run, "git_branch", repo_path=".", branch_type="local")
    uncaught = run("await git_show(repo_path='.', revision='HEAD~29')").text
    assert "line 1" in uncaught and "was cut" in uncaught  # its long notice pushes neither out
    assert not run("await git_log(repo_path='.', max_count=2)").failed
    git(top, "commit", "--allow-empty", "-m", "x" * 5000)
    error_of(run, "git_log", repo_path=".", skip=0)


def test_a_command_whose_output_was_cut_has_run_once(serve, tmp_path):
    run = serve(command={"programs": {"sh": ANY | {"write": True}}}, limits=SMALL)
    command = ["sh", "-c", "echo ran >>log; seq 3000; exit 3"]
    result = run(
        f"for _ in range(3):\n  try:\n    await run_command(command={command})\n  except RuntimeError:\n    pass"
    )
    assert result.failed and "itself ran with exit code 3" in result.text
    assert "had already run: run_command" in result.notice and "which failed" not in result.notice
    assert (tmp_path / "p/log").read_text() == "ran\n"
    assert follow(run, result.text, "text").split()[4:] == [str(n) for n in range(1, 3001)]
    handle = re.search(r'handle="(\w+)"', result.text)[1]
    assert paged(run, "read_result", "text[-5:]", handle=handle) == "3000\n"
    error_of(run, "read_result", handle=handle, pattern="1")
    # This output fits, and its JSON does not.
    error_of(run, "run_command", command=["sh", "-c", "yes '' | head -n 1500"])


def test_output_that_fits_a_value_but_was_not_kept(serve):
    run = serve(command={"programs": {"sh": ANY}})
    assert "not kept" in error_of(run, "run_command", command=["sh", "-c", "yes abcdefghi | head -c 3000000"])
    job = run(
        "(await run_command(command=['sh', '-c', 'yes abcdefghi | head -c 900000'], background=True))['job']"
    ).text
    assert "not kept" in error_of(run, "job_output", job=job, wait=20)


def test_a_wrapped_server(wrap, start):
    session = start("serve", "--policy", wrap(keys={"tools": {"mode": "code"}, "limits": SMALL}))

    def run(code):
        return session.call("execute_code", code=code)

    error = error_of(run, "other_act", deed="lines", target="2000")
    assert "itself ran" in error and len(follow(run, error, "text").splitlines()) == 2000
    assert not run("await other_act(deed='lines', target='20')").failed
