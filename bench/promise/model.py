"""The model's moves: for each tool, how to make its arguments from the vocabulary."""

from typing import NamedTuple

from promise import database
from promise.scripts import script


class Call(NamedTuple):
    tool: str
    arguments: dict
    ordinary: bool = False

    @property
    def family(self):
        if self.tool.startswith("git_"):
            return "git"
        if self.tool in ("run_command", "job_output", "stop_job", "list_commands", "read_result"):
            return "command"
        if self.tool in ("query", "export_query", "diagnose", "list_tables", "describe_table"):
            return "database"
        return "file"

    @property
    def writes_in_place(self):
        """Only the custom policy's `sh` does, and not as a job. That is documented as not recorded."""
        arguments = self.arguments
        return self.tool == "run_command" and arguments["command"][0] == "sh" and not arguments.get("background")

    @property
    def discards(self):
        """Whether it is meant to drop work from git or the disk. Only an undo brings that back."""
        is_discarding_action = self.arguments.get("action") in ("drop", "delete", "remove", "skip", "abort")
        return self.tool in ("git_restore", "git_delete_branch") or is_discarding_action


def _sometimes(names, **arguments):
    return {key: value for key, value in arguments.items() if names.random.random() < 0.4}


def _file(names):
    return {"path": names.file()}


def _folder(names):
    return {"path": names.folder()}


def _write(names):
    path = names.file()
    return {"path": path, "content": names.content(path), **_sometimes(names, append=True)}


def _edit(names):
    path = names.file()
    old = "one" if names.ordinary else names.random.choice(("one", "MARK", "exit", "\n"))
    edit = {"oldText": old, "newText": names.content(path), "replaceAll": True}
    return {"path": path, "edits": [edit], **_sometimes(names, dryRun=True)}


def _transfer(names):
    return {"source": names.spare_path(), "destination": names.new_path()}


def _command(names):
    return {"command": names.world.shell_command(names.random, script(names))}


def _export(names):
    return {"sql": database.statement(names), "path": names.new_path(), **_sometimes(names, format="jsonl")}


def _git(names, **arguments):
    return {"repo_path": names.repository(), **arguments}


def _git_with_paths(names, **arguments):
    return _git(names, **arguments, **_sometimes(names, paths=[names.file()]))


def _show(names):
    if names.random.random() < 0.5:
        return _git(names, revision=f"{names.revision()}:{names.file()}")
    return _git_with_paths(names, revision=names.revision())


def _restore(names):
    return _git(names, paths=[names.spare_path()], **_sometimes(names, source=names.revision(), staged=True))


def _stash(names):
    return _git(names, action=names.random.choice(("push", "push", "push", "pop", "apply", "drop", "list")))


def _reset(names):
    if names.random.random() < 0.3:
        return _git_with_paths(names, target=names.revision())
    return _git(names, **_sometimes(names, target=names.revision(), mode="soft"))


def _tag(names):
    action = names.random.choice(("create", "create", "delete", "list"))
    name = names.random.choice(("v1", "v2", names.revision()))
    return _git(names, action=action, name=name, **_sometimes(names, revision=names.revision(), message="Notes"))


def _work_tree(names):
    action = names.random.choice(("add", "add", "remove", "list"))
    path = names.folder() if action == "remove" else names.new_path()
    return _git(names, action=action, path=path, **_sometimes(names, branch=names.revision()))


def _log(names):
    return _git_with_paths(names, revision=names.revision(), stat=True, **_sometimes(names, pickaxe="MARK"))


# For each tool: how often it is chosen, and its arguments. A git tool that writes costs as much as fifty file calls.
MOVES = {
    "read_text_file": (8, _file),
    "read_file": (2, _file),
    "read_media_file": (5, _file),
    "read_multiple_files": (5, lambda names: {"paths": [names.file() for _ in range(4)]}),
    "get_file_info": (2, _file),
    "write_file": (26, _write),
    "edit_file": (8, _edit),
    "create_directory": (8, lambda names: {"path": names.new_path()}),
    "move_file": (10, _transfer),
    "copy_file": (8, _transfer),
    "delete_file": (4, lambda names: {"path": names.spare_path(), "recursive": True}),
    "list_directory": (2, _folder),
    "list_directory_with_sizes": (2, _folder),
    "directory_tree": (2, _folder),
    "search_files": (2, lambda names: {**_folder(names), "pattern": "**/*"}),
    "search_text": (5, lambda names: {**_folder(names), "pattern": "MARK"}),
    "list_allowed_directories": (1, lambda names: {}),
    "run_command": (24, _command),
    "job_output": (1, lambda names: {"job": names.world.last_job}),
    "stop_job": (1, lambda names: {"job": names.world.last_job}),
    "list_commands": (1, lambda names: {}),
    "read_result": (1, lambda names: {"handle": names.world.last_handle, **_sometimes(names, pattern="MARK")}),
    "query": (2, lambda names: {"sql": database.statement(names)}),
    "export_query": (8, _export),
    "diagnose": (1, lambda names: {"topic": names.random.choice(database.TOPICS)}),
    "list_tables": (1, lambda names: {"pattern": names.random.choice(("", "email"))}),
    "describe_table": (1, lambda names: {"table": "users"}),
    "git_status": (2, _git),
    "git_diff_unstaged": (2, _git_with_paths),
    "git_diff_staged": (2, _git_with_paths),
    "git_diff": (4, lambda names: _git_with_paths(names, target=names.revision())),
    "git_log": (2, _log),
    "git_show": (7, _show),
    "git_blame": (2, lambda names: _git(names, path=names.file(), **_sometimes(names, revision=names.revision()))),
    "git_branch": (1, lambda names: _git(names, branch_type="all")),
    "git_add": (3, lambda names: _git(names, files=[names.random.choice((".", names.spare_path()))])),
    "git_reset": (2, _reset),
    "git_commit": (2, lambda names: _git(names, message="Work of the model", **_sometimes(names, amend=True))),
    "git_create_branch": (2, lambda names: _git(names, branch_name=names.new_branch(), base_branch=names.revision())),
    "git_checkout": (2, lambda names: _git(names, branch_name=names.revision())),
    "git_delete_branch": (1, lambda names: _git(names, branch_name=names.revision())),
    "git_tag": (1, _tag),
    "git_worktree": (2, _work_tree),
    "git_merge": (1, lambda names: _git(names, branch=names.revision(), **_sometimes(names, squash=True))),
    "git_rebase": (2, lambda names: _git(names, onto=names.revision())),
    "git_cherry_pick": (2, lambda names: _git(names, revision=names.revision())),
    "git_revert": (1, lambda names: _git(names, revision=names.revision())),
    "git_sequence": (1, lambda names: _git(names, action=names.random.choice(("continue", "skip", "abort")))),
    "git_stash": (3, _stash),
    "git_restore": (1, _restore),
    "git_fetch": (1, lambda names: _git(names, remote="origin")),
    "git_pull": (1, lambda names: _git(names, remote="origin", **_sometimes(names, rebase=True))),
    "git_push": (2, lambda names: _git(names, remote="origin", branch=names.branch(), **_sometimes(names, force=True))),
}


def draw_weights(random, offered):
    """Each episode favours some tools, so that runs of related calls are common."""
    return {tool: weight * random.choice((1, 1, 4)) for tool, (weight, _) in MOVES.items() if tool in offered}


def draw_call(names, weights):
    [tool] = names.random.choices(list(weights), list(weights.values()))
    _, make_arguments = MOVES[tool]
    return Call(tool, make_arguments(names), names.ordinary)
