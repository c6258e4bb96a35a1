"""The `programs` of the first policy: for each ecosystem, one rule in full and others that differ from it."""

import os
from dataclasses import dataclass, field, replace

from stockade.setup.init import declared
from stockade.setup.init.knowledge import Ecosystem
from stockade.setup.init.needs import Needs
from stockade.setup.init.project import Project, expand_values
from stockade.setup.init.registries import private_addresses, registries
from stockade.setup.init.rules import Rule, Rules, with_tilde

_FIRST = -100  # a rank before any folder of the PATH
_WORKING_DAY = "8h"
_DJANGO_PORT = 8000


@dataclass
class Group:
    """Commands that share a rule."""

    anchor: str
    keys: list[str]
    rule: Rule
    hosts: list[str] = field(default_factory=list)  # the registries
    online: dict[str, str] = field(default_factory=dict)  # the variables that turn them on


def groups(rules: Rules, name: str, ecosystem: Ecosystem, *, network: bool) -> list[Group]:
    """The first is the one that the others are written as changes to."""
    project = rules.project
    programs = _programs(rules, name, ecosystem)
    tools = [tool for tool in _tools(rules, ecosystem, can_install=bool(programs)) if tool not in programs]

    found = rules.of_ecosystem(ecosystem)
    found.add(rules.of_scripts(ecosystem))
    for tool in tools:
        found.add(rules.of_program(tool, first=ecosystem.bins) or Needs())
    if ecosystem.wrapper in programs:
        found.path[project.root] = len(os.get_exec_path())
    bins = [project.path(folder) for folder in _present(project, ecosystem.bins)]
    with_bins = replace(found, path=found.path | dict.fromkeys(bins, _FIRST))
    # A copy of the package manager among the project's packages must not take the place of the person's.
    if not ecosystem.inside and all(map(rules.finder.find, set(programs) - {ecosystem.wrapper})):
        found.path = {folder: rank for folder, rank in found.path.items() if folder not in bins}
    else:
        found = with_bins

    main = Group(name, programs, {"arguments": "any"} | rules.rule(found, ecosystem.memory))
    tool_rule = {"arguments": "any"} | rules.rule(with_bins, ecosystem.memory)
    result = [main, Group(f"{name}-tools", tools, tool_rule)]
    result += _django(project, name, ecosystem, [*programs, *tools], tool_rule)
    if programs:
        install = _install(rules, name, ecosystem, main.rule)
        result.append(install)
        _offer_registries(rules, ecosystem, install if ecosystem.install else main, network=network)
        result.append(_serve(project, name, ecosystem, main.rule))
    return [group for group in result if group.keys]


def protected(project: Project, ecosystem: Ecosystem) -> list[str]:
    return _present(project, ecosystem.protect)


def _present(project: Project, folders: tuple[str, ...]) -> list[str]:
    """The one that exists, or else the one that an install would make."""
    return [*filter(project.has, folders), *folders][:1]


def _programs(rules: Rules, name: str, ecosystem: Ecosystem) -> list[str]:
    programs = [program for program in ecosystem.programs if rules.finder.find(program, last=ecosystem.bins)]
    if ecosystem.wrapper and rules.project.has(ecosystem.wrapper):
        programs.append(ecosystem.wrapper)
    if not programs:
        rules.project.note(f"The project uses {name}, but `{ecosystem.programs[0]}` is not on your PATH.")
    return programs


def _tools(rules: Rules, ecosystem: Ecosystem, *, can_install: bool) -> list[str]:
    project = rules.project
    packages = declared.packages(project, ecosystem) | set(declared.programs_in_scripts(project, ecosystem))
    tools = []
    for name, tool in ecosystem.tools.items():
        in_project = any(project.has(os.path.join(folder, name)) for folder in ecosystem.bins)
        is_declared = (tool.package or name) in packages
        will_be_installed = is_declared and can_install and bool(ecosystem.bins)
        is_used = is_declared or any(map(project.has, tool.signs))
        if in_project or will_be_installed or (is_used and rules.finder.find(name)):
            tools.append(name)
    return tools


def _installed_for(rules: Rules, ecosystem: Ecosystem) -> list[Ecosystem]:
    """A Makefile has no packages of its own. It installs those of the ecosystems that its recipes call."""
    if not ecosystem.recipes:
        return [ecosystem]
    names = {os.path.basename(word) for word in declared.programs_in_scripts(rules.project, ecosystem)}
    others = [other for other in rules.ecosystems.values() if other is not ecosystem]
    return [other for other in others if names.intersection((*other.programs, *other.install))]


def _install(rules: Rules, name: str, ecosystem: Ecosystem, main: Rule) -> Group:
    served = _installed_for(rules, ecosystem)
    keys = list(ecosystem.install) if served else []
    if ecosystem.recipes:
        targets = declared.targets(rules.project, ecosystem)
        keys = [key for key in keys if key.split()[-1] in targets]
    rule = dict(main)
    for other in served:
        if other.protect:
            rule["unprotect"] = protected(rules.project, other)
        if other.install_env:
            rule["env"] = rule.get("env", {}) | other.install_env
    return Group(f"{name}-install", keys, rule)


def _offer_registries(rules: Rules, ecosystem: Ecosystem, group: Group, *, network: bool) -> None:
    for served in _installed_for(rules, ecosystem):
        places = rules.places(served)
        found = registries(rules.project, served, places)
        group.hosts += [host for host in found.hosts if host not in group.hosts]
        online = expand_values(served.online, places)
        online |= {name: value for name, value in found.env.items() if name in served.offline}
        group.online |= {name: with_tilde(value) for name, value in online.items()}
        for host in found.hosts:
            if host in found.from_project:  # not looked up: the model could have chosen the name
                rules.project.note(f"The project's own files name the registry {host}. Check that you trust it.")
            elif network:
                for address in private_addresses(host):
                    if address not in group.hosts:
                        group.hosts.append(address)
                        rules.project.note(f"{host} is at the private address {address}, so that is listed too.")


def _as_server(rule: Rule, ports: list[int]) -> Rule:
    return rule | {"ports": ports, "timeout": _WORKING_DAY}


def _serve(project: Project, name: str, ecosystem: Ecosystem, main: Rule) -> Group:
    scripts = declared.dev_scripts(project, ecosystem)
    keys = [f"{runner} {script}" for script in scripts for runner in ecosystem.script_runners]
    if "start" in scripts and name == "npm":  # the one of these names for which npm needs no `run`
        keys.append("npm start")
    ports = sorted({port for each in scripts.values() for port in each})
    return Group(f"{name}-dev", keys, _as_server(main, ports))


def _django(project: Project, name: str, ecosystem: Ecosystem, allowed: list[str], rule: Rule) -> list[Group]:
    """A command joins a job's layer, and so shares its database, only if their rules give the same sandbox."""
    runners = [runner for runner in ecosystem.python_runners if runner.split()[0] in allowed]
    keys = [f"{runner} {script}" for script in declared.django_scripts(project) for runner in runners]
    return [
        Group(f"{name}-django", keys, rule),
        Group(f"{name}-runserver", [f"{key} runserver" for key in keys], _as_server(rule, [_DJANGO_PORT])),
    ]
