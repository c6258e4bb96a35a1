"""From the entry of an ecosystem to what its programs need in one project."""

import base64
import glob
import hashlib
import os
import re
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from stockade.setup.init import declared, needs
from stockade.setup.init.finder import Finder
from stockade.setup.init.knowledge import DEFAULT_MEMORY, Ecosystem, Tool, ecosystems
from stockade.setup.init.needs import Needs
from stockade.setup.init.project import Project, Setting, expand_all, expand_values
from stockade.setup.init.registries import registries
from stockade.setup.init.secrets import may_hold_credential
from stockade.setup.init.under_ceiling import UnderCeiling
from stockade_policy.paths import upwards
from stockade_sandbox.bwrap import HOME
from stockade_sandbox.network import PROXY

Rule = dict[str, Any]

TIMEOUT = "15m"


def with_tilde(text: str) -> str:
    return re.sub(f"^{re.escape(str(Path.home()))}(?=/)", "~", text)


class Rules:
    def __init__(self, project: Project) -> None:
        self.project = project
        self.finder = Finder(project)
        self.under_ceiling = UnderCeiling(project)
        self.ecosystems = {
            name: replace(each, bins=tuple(expand_all(each.bins, self.places(each))))
            for name, each in declared.ecosystems_of(project).items()
        }
        usual = [folder for each in ecosystems().ecosystems.values() for folder in each.bins if "$" not in folder]
        self.bins = list(
            dict.fromkeys([*(folder for each in self.ecosystems.values() for folder in each.bins), *usual])
        )
        self._known: dict[tuple[str, ...], Needs] = {}

    def places(self, ecosystem: Ecosystem) -> dict[str, str]:
        digest = hashlib.sha256(os.fsencode(self.project.root)).digest()
        places = {
            "project": self.project.root,
            "sandbox_home": HOME,
            "proxy_host": PROXY[0],
            "proxy_port": str(PROXY[1]),
            "project_hash": base64.urlsafe_b64encode(digest).decode()[:8],  # as in the names of Poetry's environments
        }
        for name, sources in ecosystem.places.items():
            for setting in self.project.lookup(sources, places):
                if value := self._place(setting, expand_all(ecosystem.versions_in.get(name, ()), places)):
                    places[name] = value
                    break
        return places

    def _place(self, setting: Setting, holders: list[str]) -> str:
        if not setting.text.isprintable():
            return ""
        if setting.file:
            return setting.text if self._is_version_in(setting.text, holders) else ""
        value = os.path.expanduser(setting.text)
        if os.path.isabs(value) and ("*" in value or value.endswith("/")):
            return max(glob.glob(value), default="").rstrip("/")
        return value

    def _is_version_in(self, folder: str, holders: list[str]) -> bool:
        """Whether a folder that the project names is one that the person's own tool would have chosen."""
        parent, version = os.path.split(folder)
        allowed = [os.path.join(above, holder) for above in upwards(self.project.root) for holder in holders]
        return parent in allowed and bool(re.fullmatch(r"v[0-9]+", version)) and self.project.trusts(folder)

    def of_ecosystem(self, ecosystem: Ecosystem) -> Needs:
        """What every program of the ecosystem gets."""
        if ecosystem.programs not in self._known:
            self._known[ecosystem.programs] = self._work_out(ecosystem)
        return deepcopy(self._known[ecosystem.programs])

    def _work_out(self, ecosystem: Ecosystem) -> Needs:
        places = self.places(ecosystem)
        found = Needs(
            read=expand_all(ecosystem.read, places),
            stores=expand_all(ecosystem.stores, places),
            env=expand_values(ecosystem.env, places) | registries(self.project, ecosystem, places).env,
            git=not declared.packages(self.project, ecosystem).isdisjoint(ecosystem.versions_from_git),
        )
        found.env |= expand_values(ecosystem.offline, places)
        for path in expand_all(ecosystem.settings, places):
            if may_hold_credential(self.project.text(path)):
                self.project.note(f"{path} may hold a credential, so programs run without it.")
            else:
                found.read.append(path)
        for name in (*ecosystem.programs, *expand_all(ecosystem.uses, places)):
            if "/" in name:
                found.add(self.finder.needs_of(self.project.path(name)))
            else:
                found.add(self.finder.find(name, last=ecosystem.bins) or Needs())
        return found

    def of_scripts(self, ecosystem: Ecosystem) -> Needs:
        """What the programs in the project's scripts need. They are looked up as the person's shell would."""
        found = Needs()
        last = () if ecosystem.bins else self.bins  # a package manager adds its own folder
        for word in declared.programs_in_scripts(self.project, ecosystem):
            found.git = found.git or word == "git"
            if "/" in word:
                if self.project.holds(path := self.project.path(word)) and os.access(path, os.X_OK):
                    found.add(self.finder.needs_of(path))
                if owner := self.ecosystem_of(os.path.basename(word)):  # such as $(VENV)/bin/pytest
                    found.add(self.of_ecosystem(owner))
            elif not any(self.project.has(os.path.join(folder, word)) for folder in ecosystem.bins):
                found.add(self.of_program_in_script(word, last))
        return found

    def of_program_in_script(self, name: str, last: Sequence[str] = ()) -> Needs:
        """The model may have written that script, so the person is told of each program of their own that it gets."""
        found = self.of_program(name, last=last) or Needs()
        if not self.ecosystem_of(name):
            for entry in needs.search_path(self.project, found):
                if os.path.basename(entry) == name:
                    self.project.note(f"The project's scripts run {entry}, so the model can read and run that file.")
        return found

    def ecosystem_of(self, program: str) -> Ecosystem | None:
        for ecosystem in self.ecosystems.values():
            if program in (*ecosystem.programs, *ecosystem.tools):
                return ecosystem
        others = [each for each in ecosystems().ecosystems.values() if not each.inside]
        return next((each for each in others if program in each.programs), None)

    def of_program(self, name: str, first: Sequence[str] = (), last: Sequence[str] = ()) -> Needs | None:
        found = self.finder.find(name, first, last)
        if found and (ecosystem := self.ecosystem_of(name)):
            found.add(self.of_ecosystem(ecosystem))
            for helper in ecosystem.tools.get(name, Tool()).uses:
                found.add(self.finder.find(helper) or Needs())
        return found

    def rule(self, found: Needs, memory: str) -> Rule:
        rule = {
            "write": "staged",
            "cache": True,
            "memory": memory,
            "timeout": TIMEOUT,
            "git": "filtered" if found.git else None,
            "path": [with_tilde(path) for path in needs.search_path(self.project, found)],
            "read": [with_tilde(path) for path in needs.read(self.project, found)],
            "stores": [with_tilde(path) for path in needs.stores(self.project, found)],
            "env": {name: with_tilde(value) for name, value in found.env.items()},
        }
        return {key: value for key, value in self.under_ceiling.rule(rule).items() if value}


def rule_for(program: str, root: Path, also_writable: Sequence[str] = ()) -> Rule | None:
    """The keys, other than the forms of its arguments, that a program needs here. None if it is not installed."""
    if "/" in program or not program.isprintable():
        return None
    rules = Rules(Project(root, also_writable))
    ecosystem = rules.ecosystem_of(program)
    if ecosystem and program in ecosystem.programs:
        found = rules.of_program(program, last=rules.bins)
        if found:
            found.add(rules.of_scripts(ecosystem))
    else:
        found = rules.of_program(program, first=rules.bins)
    if found is None:
        return None
    rule = rules.rule(found, ecosystem.memory if ecosystem else DEFAULT_MEMORY)
    if "path" in rule:  # the policy may have other grants, in which a relative folder would mean something else
        rule["path"] = [with_tilde(rules.project.path(os.path.expanduser(folder))) for folder in rule["path"]]
    return rule
