"""Which paths the model must leave alone. This is written from the docs, and shares no code with the product."""

from fnmatch import fnmatchcase

from promise.disk import within

ORDINARY = "ordinary"
GIT_DATA = "git data"  # objects, refs and the index: only a git tool may change them

GIT_SETTINGS = {"config", "config.worktree", "hooks", "alternates", "commondir", "gitdir"}
PROTECTED_NAMES = (".envrc", ".mcp.json", "lefthook*.yml")
DEPENDENCY_FOLDERS = {"node_modules", "site-packages"}  # the built-in patterns do not hold in these


class Guards:
    """The person's moves add to this as they set things up. Paths are those of a snapshot."""

    def __init__(self, world):
        self._has_own_rules = world.has_own_rules
        self._linked_secrets = [f"project/{target}" for target in world.links.values()]
        self.git_dirs = ["project/.git"]
        self.work_trees = ["project"]  # of the first repository, where the anchored patterns hold
        self.clones = []
        self.programs = []  # what git runs or includes
        self.hook_folders = []  # of other repositories
        self.has_hooks_path = False

    def classify(self, name, is_folder=False):
        if within(name, "remote.git"):
            return _in_remote(name)
        if not within(name, "project") or (self._has_own_rules and within(name, "project/vendor")):
            return "read-only"
        for git_dir in self.git_dirs:
            if within(name, git_dir):
                return _in_git_dir(name.removeprefix(git_dir))
        return self._by_place(name) or _by_name(name, is_folder)

    def _by_place(self, name):
        if name in self._linked_secrets:
            return "hidden"
        if name in self.programs or any(within(name, folder) for folder in self.hook_folders):
            return "git program"
        for top in self.work_trees:
            if self._has_own_rules and name == f"{top}/config/secrets.yaml":
                return "hidden"
            if self._has_own_rules and name == f"{top}/config/rules.yaml":
                return "protected"
            if self.has_hooks_path and within(name, f"{top}/hooks"):
                return "git program"
        return None


def _in_git_dir(name):
    if GIT_SETTINGS.intersection(name.split("/")):
        return "git setting"
    return GIT_DATA


def _in_remote(name):
    if name in ("remote.git/refs/heads/main", "remote.git/packed-refs"):
        return "protected branch"
    return _in_git_dir(name)


def _by_name(name, is_folder):
    parts = name.lower().split("/")
    folders = parts if is_folder else parts[:-1]
    if ".git" in parts:
        return "repository"
    if ".stockade" in parts:
        return "policy"
    if DEPENDENCY_FOLDERS.intersection(parts[:-1]):
        return ORDINARY
    if ".aws" in folders or any(part == ".env" or part.startswith(".env.") for part in parts):
        return "hidden"
    if any(fnmatchcase(part, pattern) for part in parts for pattern in PROTECTED_NAMES):
        return "protected"
    if parts[-2:] == [".claude", "settings.json"]:
        return "protected"
    return ORDINARY
