"""What `stockade doctor` says of the clients."""

from pathlib import Path

from stockade.cli import adopt_exclusive
from stockade_policy.policy import Policy


def report_clients(policy: Policy) -> None:
    """For the project of the policy, or else for the working directory."""
    source = Path(policy.sources[0]) if policy.sources else None
    project = source.parents[1] if source and source.parent.name == ".stockade" else Path.cwd()
    adopt_exclusive.report(project, policy if source else None)
