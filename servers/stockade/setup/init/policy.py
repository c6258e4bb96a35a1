"""The text of the first policy."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from stockade.setup.init import hooks, programs, repository, secrets
from stockade.setup.init.project import Project
from stockade.setup.init.rules import Rules, with_tilde
from stockade.setup.init.writing import entry, flow, hook_lines, program_lines

_RUN_LATER = (".github", ".gitlab-ci.yml", ".venv", "venv")
_HEAD = (
    "# Whatever is not granted here is denied. `stockade policy check` shows the effect.",
    "# prettier-ignore",  # before `---` it covers the whole file, whatever the project's style
    "---",
    "version: 1",
)


class Draft(NamedTuple):
    text: str
    notes: list[str]


def _files(rules: Rules, path: Path, hide: Sequence[str], protect: Sequence[str]) -> Iterator[str]:
    project = rules.project
    secrets.note_logins(project)
    yield "files:"
    yield from entry(
        "  ", "write", ["." if path.parent == Path(project.root, ".stockade") else with_tilde(project.root)]
    )
    if hidden := [*secrets.hide_patterns(project), *hide]:
        yield from entry("  ", "hide", hidden, "these look like secrets; .env, keys and logins are hidden anyway")
    protected = [name for name in _RUN_LATER if project.has(name)]
    protected += hooks.named_by_lefthook(project)
    for ecosystem in rules.ecosystems.values():
        protected += programs.protected(project, ecosystem)
    if patterns := [*(f"/{name}" for name in dict.fromkeys(protected)), *protect]:
        who = "you, your CI or your client" if protect else "you or your CI"
        yield from entry("  ", "protect", patterns, f"{who} run what is in these")


def _git(rules: Rules) -> Iterator[str]:
    project = rules.project
    if not project.has(".git"):
        return
    urls = rules.under_ceiling.remotes(repository.remote_urls(project.root))
    hook_rule = hooks.rule(rules)
    yield "git:" if urls or hook_rule else "git: {}"
    if urls:
        yield "  remotes:   # listed ones may be fetched"
    for url in urls:
        yield f"    - url: {flow(url)}"
        yield "      # push: [agent/*]   # the branches that the model may push"
    if hook_rule:
        yield from hook_lines(hook_rule)


def _command(rules: Rules, *, network: bool) -> Iterator[str]:
    lines: list[str] = []
    for name, ecosystem in rules.ecosystems.items():
        lines += program_lines(programs.groups(rules, name, ecosystem, network=network), network=network)
    if not lines:
        return
    yield "command:"
    if rules.project.has(".env"):
        yield "  # If the tests need .env, give their program `reveal: [.env]`. The model could then print it."
    yield "  programs:   # these run the project's code, so their sandbox is the boundary"
    yield from lines


def draft(
    root: Path, path: Path, *, network: bool = False, hide: Sequence[str] = (), protect: Sequence[str] = ()
) -> Draft:
    """`path` is where the policy will be."""
    rules = Rules(Project(root))
    sections = [
        _HEAD,
        _files(rules, path, hide, protect),
        ["filesystem: {}"],
        _git(rules),
        _command(rules, network=network),
    ]
    texts = ["\n".join(lines) for lines in sections]
    return Draft("\n\n".join(filter(None, texts)) + "\n", rules.project.notes)
