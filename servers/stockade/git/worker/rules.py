"""The policy's file rules, with the facts that a call has brought along."""

from stockade.guards.facts import Facts, with_facts
from stockade_policy.files import ANY_NAME, Files
from stockade_policy.paths import join


class Rules:
    """Keeps the rules for the latest facts, since compiling their patterns takes longer than most runs of git."""

    def __init__(self, files: Files) -> None:
        self._of_policy = files
        self._latest: tuple[Facts, Files] | None = None

    def with_facts(self, facts: Facts) -> Files:
        if not self._latest or self._latest[0] != facts:
            self._latest = facts, with_facts(self._of_policy, facts)
        return self._latest[1]

    def compile(self, facts: Facts) -> None:
        """Compile the patterns ahead of a call that will probably bring these facts."""
        files = self.with_facts(facts)
        for path in files.roots:
            files.denial_for(join(path, ANY_NAME), "write", is_dir=False)
        for patterns in (files.hiding, files.every_pattern, files.waypoints):
            patterns.may_match(ANY_NAME)
