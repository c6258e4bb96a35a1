"""The temporary folder of one episode: a home, a policy and a project, on one disk or on two."""

import json
import os

from history import privileges
from promise import world
from promise.world import IDENTITY, save

MB = 1 << 20
DISK_BYTES = 1024 * MB
LAYOUTS = ("the usual disk", "one small disk", "two small disks")


class World(world.World):
    def __init__(self, root, stockade, layout, history):
        super().__init__(root, stockade)
        self._history = history
        self.policy = self.root / "policy.yaml"
        self.project = self.root / "disk/project"
        self.home = self.root / ("second/home" if layout == "two small disks" else "disk/home")
        self.small_disks = [] if layout == "the usual disk" else sorted({self.project.parent, self.home.parent})
        self.audit = self.root / "audit.jsonl"  # on a full disk, the log would refuse calls before the history does

    def open(self):
        for disk in self.small_disks:
            disk.mkdir()
            privileges.mount_disk(disk, DISK_BYTES)
            self.resources.callback(privileges.unmount_disk, disk)
        save(self.home / ".gitconfig", IDENTITY)
        self.project.mkdir(parents=True)
        self.git(self.project, "init", "--template=", "--initial-branch=main", check=True)
        self.configure()

    def configure(self):
        policy = {
            "version": 1,
            "files": {"write": [str(self.project)]},
            "filesystem": {},
            "git": {},
            "command": {"programs": {"bash": {"options": {"-c": "text"}, "write": "staged"}}},
            "audit": {"path": str(self.audit)},
            "limits": {"calls_per_minute": 10**6},
        }
        if self._history:
            policy["history"] = self._history
        self.policy.write_text(json.dumps(policy))

    def server_environment(self):
        return super().server_environment() | {"PATH": world.SYSTEM_PATH}

    def fill(self, disk, free_bytes):
        usage = os.statvfs(disk)
        privileges.resize_disk(disk, (usage.f_blocks - usage.f_bfree) * usage.f_frsize + free_bytes)

    def free(self, disk):
        privileges.resize_disk(disk, DISK_BYTES)
