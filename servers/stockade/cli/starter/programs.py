"""The `programs` of the first policy: for each ecosystem, one rule in full and others that differ from it."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field

from stockade.cli.starter import declared
from stockade.cli.starter.knowledge import Ecosystem
from stockade.cli.starter.needs import Needs
from stockade.cli.starter.project import expand_values
from stockade.cli.starter.registries import registries
from stockade.cli.starter.rules import Rule, Rules, with_tilde

_FIRST = -100  # a rank before any folder of the PATH
_WORKING_DAY = "8h"


@dataclass
class Group:
    """Commands that share a rule."""

    anchor: str
    keys: list[str]
    rule: Rule
    hosts: list[str] = field(default_factory=list)  # the registries, with the variables that turn them on
    online: dict[str, str] = field(default_factory=dict)


def groups(rules: Rules, name: str, ecosystem: Ecosystem, *, network: bool) -> list[Group]:
    """The first is the one that the others are written as changes to."""
    project = rules.project
    found = rules.of_ecosystem(ecosystem)
    found.add(rules.of_scripts(ecosystem))
    programs = [program for program in ecosystem.programs if rules.finder.find(program, last=ecosystem.bins)]
    if ecosystem.wrapper and project.has(ecosystem.wrapper):
        programs.append(ecosystem.wrapper)
        found.path[project.root] = len(os.get_exec_path())
    if ecosystem.programs[0] not in programs and ecosystem.wrapper not in programs:
        project.note(f"The project uses {name}, but `{ecosystem.programs[0]}` is not on your PATH.")

    tools = [tool for tool in _tools(rules, ecosystem, can_install=bool(programs)) if tool not in programs]
    with_tools = Needs(path={project.path(folder): _FIRST for folder in _bins(rules, ecosystem)})
    with_tools.add(found)
    for tool in tools:
        with_tools.add(rules.of_program(tool, first=ecosystem.bins) or Needs())
    # The package manager starts the same tools, but a copy of it in the project must not take its place.
    without_tools = Needs(with_tools.path if ecosystem.inside else found.path)
    without_tools.add(Needs({}, with_tools.read, with_tools.stores, with_tools.env, with_tools.git))

    main = Group(name, programs, {"arguments": "any"} | rules.rule(without_tools, ecosystem.memory))
    result = [main, Group(f"{name}-tools", tools, {"arguments": "any"} | rules.rule(with_tools, ecosystem.memory))]
    if programs:
        fetching = main
        if ecosystem.install:
            fetching = _install(rules, name, ecosystem, main.rule)
            result.append(fetching)
        _offer_registries(rules, ecosystem, fetching, network=network)
        if ports := declared.dev_ports(project, ecosystem):
            result.append(_serve(rules, name, ecosystem, main.rule, ports))
    return [group for group in result if group.keys]


def _bins(rules: Rules, ecosystem: Ecosystem) -> list[str]:
    return [folder for folder in ecosystem.bins if rules.project.has(folder)][:1] or list(ecosystem.bins[:1])


def protected(rules: Rules, ecosystem: Ecosystem) -> list[str]:
    """Those that exist, or else the one that an install would make."""
    return [name for name in ecosystem.protect if rules.project.has(name)] or list(ecosystem.protect[:1])


def _tools(rules: Rules, ecosystem: Ecosystem, *, can_install: bool) -> Iterator[str]:
    packages = declared.packages(rules.project, ecosystem) | set(declared.script_words(rules.project, ecosystem))
    for name, tool in ecosystem.tools.items():
        in_project = any(rules.project.has(os.path.join(folder, name)) for folder in ecosystem.bins)
        is_declared = (tool.package or name) in packages
        may_be_installed = is_declared and can_install and bool(ecosystem.bins)
        is_used = is_declared or any(map(rules.project.has, tool.signs))
        if in_project or may_be_installed or (is_used and rules.finder.find(name)):
            yield name


def _install(rules: Rules, name: str, ecosystem: Ecosystem, main: Rule) -> Group:
    rule = dict(main)
    if ecosystem.protect:
        rule["unprotect"] = protected(rules, ecosystem)
    if ecosystem.install_env:
        rule["env"] = main.get("env", {}) | ecosystem.install_env
    return Group(f"{name}-install", list(ecosystem.install), rule)


def _offer_registries(rules: Rules, ecosystem: Ecosystem, group: Group, *, network: bool) -> None:
    places = rules.places(ecosystem)
    found = registries(rules.project, ecosystem, places)
    group.hosts = found.hosts
    online = expand_values(ecosystem.online, places)
    online |= {name: value for name, value in found.env.items() if name in ecosystem.offline}
    group.online = {name: with_tilde(value) for name, value in online.items()}
    if network and found.from_project:
        hosts = ", ".join(dict.fromkeys(found.from_project))
        rules.project.note(f"The project's own files name the registry {hosts}. Check that you trust it.")


def _serve(rules: Rules, name: str, ecosystem: Ecosystem, main: Rule, ports: list[int]) -> Group:
    """A server must see edits as they happen, so it works in place."""
    rule = main | {"write": True, "ports": ports, "timeout": _WORKING_DAY}
    for path in map(rules.project.path, ecosystem.linked):
        if os.path.isdir(path) and os.path.realpath(path) == path:
            rule["read"] = [*rule.get("read", []), with_tilde(path)]
    return Group(f"{name}-dev", list(ecosystem.serve), rule)
