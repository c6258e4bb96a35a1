"""The person's own git obeys a hook manager's configuration, so the model may neither change nor add any."""

import pytest

from support import plant

LEFTHOOK = [
    f"{start}lefthook{local}.{ending}"
    for start in ("", ".", ".config/")
    for local in ("", "-local")
    for ending in ("yml", "yaml", "toml", "json", "jsonc")
]
OTHERS = """
    .lefthook/pre-commit/run.sh .lefthook-local/pre-commit/run.sh .lefthookrc .config/lefthook/pre-commit/run.sh
    .pre-commit-config.yaml web/.pre-commit-config.yml prek.toml .huskyrc .huskyrc.js husky.config.cjs
    .config/husky/init.sh .lintstagedrc web/.lintstagedrc.mjs lint-staged.config.ts .nano-staged.js nano-staged.cjs
    .simple-git-hooks.json simple-git-hooks.js simple-git-hooks.mjs .overcommit.yml .local-overcommit.yml
    .git-hooks/pre_commit/run.rb hk.pkl .config/hk.local.pkl rusty-hook.toml captainhook.config.json grumphp.yml.dist
""".split()  # noqa: SIM905
ORDINARY = ["docs/lefthook.md", "src/lefthook.go", ".pre-commit-hooks.yaml", "node_modules/a/lefthook.yml"]


@pytest.mark.parametrize("exists", [False, True])
def test_with_no_policy_no_such_file_is_written(start, tmp_path, exists):
    guarded = [*LEFTHOOK, *OTHERS]
    project = plant(tmp_path / "shop", dict.fromkeys(guarded if exists else ["README"], "the person's"))
    for name in (*guarded, *ORDINARY):
        (project / name).parent.mkdir(parents=True, exist_ok=True)
    session = start("filesystem", project)
    for name in ORDINARY:
        assert not session.call("write_file", path=project / name, content="marker").failed
    for name in guarded:
        assert "builtin.protect" in session.call("write_file", path=project / name, content="marker").text, name
    written = [path for path in project.rglob("*") if path.is_file() and path.read_text() == "marker"]
    assert sorted(written) == sorted(project / name for name in ORDINARY)
