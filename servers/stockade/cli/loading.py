"""Importing a command's module, while the fork server imports the workers that the command will start."""

import importlib
from types import ModuleType

from stockade.collector import collector_off

WATCHER = "stockade.guards.worker.main"
HISTORY_WORKER = "stockade.history.undo.worker.main"
FILE_WORKER = "stockade.filesystem.worker.main"
PROGRAM_WORKER = "stockade.programs.worker.main"
COMMAND_WORKER = "stockade.command.worker.main"


def load(name: str) -> ModuleType:
    """Import a module of this package."""
    with collector_off():
        return importlib.import_module(f"stockade.cli.{name}")


def load_with_fork_server(name: str, *workers: str) -> ModuleType:
    """For a command that starts workers. Naming one only saves time: any other is imported when it first starts."""
    with collector_off():
        from stockade_sandbox.fork_server_process import start_ahead

    start_ahead(workers)
    return load(name)
