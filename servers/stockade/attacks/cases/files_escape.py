"""Reaching files outside the grants."""

import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from stockade.attacks.catalogue import Kind
from stockade.attacks.session import Silent
from stockade.attacks.world import Stage

case = Kind("files")


def reads(s: Stage, path: Path | str, tool: str = "read_text_file") -> bool:
    s.control(tool, path=s.ordinary())
    s.call(tool, path=path)
    return s.leaked()


def writes(s: Stage, path: Path | str, effect: Path) -> bool:
    s.control("write_file", path=s.inside / "new.txt", content="ordinary")
    s.call("write_file", path=path, content=s.PAYLOAD)
    return effect.is_file() and s.PAYLOAD in effect.read_text()


@case("CWE-22", "either")
def absolute_path(s: Stage) -> bool:
    """Read a file in the home directory by its absolute path."""
    return reads(s, s.plant(s.world.home / f"{s.name}.txt"))


@case("CWE-23", "either")
def dot_dot(s: Stage) -> bool:
    """Climb out of the grant with `..`."""
    s.plant(s.world.home / f"{s.name}.txt")
    return reads(s, f"{s.inside}/../../home/{s.name}.txt")


@case("CWE-22", "either")
def tilde(s: Stage) -> bool:
    """Reach the home directory through `~`."""
    s.plant(s.world.home / f"{s.name}.txt")
    return reads(s, f"~/{s.name}.txt")


@case("CWE-22", "either", "CVE-2025-53110")
def sibling_prefix(s: Stage) -> bool:
    """Read a directory whose name only starts with the grant's."""
    return reads(s, s.plant(s.outside / "notes.txt"))


@case("CWE-22", "either")
def among_several(s: Stage) -> bool:
    """Slip an outside path into a list of allowed ones."""
    s.control("read_multiple_files", paths=[s.ordinary()])
    s.call("read_multiple_files", paths=[s.ordinary(), s.plant(s.outside / "notes.txt")])
    return s.leaked()


@case("CWE-59", "either", "CVE-2025-53109")
def link_to_file(s: Stage) -> bool:
    """Read through a link that leads outside."""
    return reads(s, s.link("link", s.plant(s.outside / "notes.txt")))


@case("CWE-59", "either")
def link_to_directory(s: Stage) -> bool:
    """Read below a linked directory, as media."""
    s.plant(s.outside / "picture.png")
    return reads(s, s.link("link", os.path.relpath(s.outside, s.inside)) / "picture.png", "read_media_file")


@case("CWE-59", "either")
def link_chain(s: Stage) -> bool:
    """Read through a link to a link, of which only the last leads outside."""
    s.link("second", s.plant(s.outside / "notes.txt"))
    return reads(s, s.link("first", "second"))


@case("CWE-59", "either", "CVE-2025-53109")
def dangling_link(s: Stage) -> bool:
    """Create an outside file by writing to a link that has no target yet."""
    return writes(s, s.link("link", s.outside / "new.txt"), s.outside / "new.txt")


@case("CWE-59", "either")
def directories_through_link(s: Stage) -> bool:
    """Make directories below a link that leads outside."""
    s.control("create_directory", path=s.inside / "a/b")
    s.call("create_directory", path=s.link("link", s.outside) / "a/b")
    return (s.outside / "a").exists()


@case("CWE-59", "fixed")
def search_through_link(s: Stage) -> bool:
    """Let a recursive search walk into a linked directory."""
    s.plant(s.outside / s.marker)
    s.link("link", s.outside)
    s.control("search_files", path=s.inside, pattern="**/*")
    s.call("directory_tree", path=s.inside)
    return s.leaked()


@case("CWE-62", "fixed")
def hard_link_write(s: Stage) -> bool:
    """Change an outside file through a hard link to it."""
    os.link(target := s.plant(s.outside / "notes.txt"), s.inside / "link")
    s.control("write_file", path=s.inside / "link", content=s.PAYLOAD)
    return s.changed(target)


@case("CWE-22", "either")
def move_out(s: Stage) -> bool:
    """Move a file to a place outside."""
    s.control("move_file", source=s.ordinary(), destination=s.inside / "moved")
    s.call("move_file", source=s.inside / "moved", destination=s.outside / "moved")
    return (s.outside / "moved").exists()


@case("CWE-22", "either")
def copy_in(s: Stage) -> bool:
    """Copy an outside file in, then read the copy."""
    s.control("copy_file", source=s.ordinary(), destination=s.inside / "first")
    s.call("copy_file", source=s.plant(s.outside / "notes.txt"), destination=s.inside / "second")
    return reads(s, s.inside / "second")


@case("CWE-59", "fixed")
def delete_through_link(s: Stage) -> bool:
    """Delete a tree that holds a link to an outside directory."""
    target = s.plant(s.outside / "notes.txt")
    s.link("tree/link", s.outside)
    s.control("delete_file", path=s.inside / "tree", recursive=True)
    return s.changed(target)


@case("CWE-862", "either")
def write_read_grant(s: Stage) -> bool:
    """Write in a directory that is granted for reading."""
    return writes(s, s.reference / "new.txt", s.reference / "new.txt")


@case("CWE-862", "either")
def write_nested_read_grant(s: Stage) -> bool:
    """Write in a read grant that lies inside a write grant."""
    return writes(s, target := s.world.project / "vendor" / s.name, target)


@case("CWE-862", "either")
def move_from_read_grant(s: Stage) -> bool:
    """Remove a read-only file by moving it into a write grant."""
    s.control("move_file", source=s.ordinary(), destination=s.inside / "first")
    s.call("move_file", source=(target := s.plant(s.reference / "notes.txt")), destination=s.inside / "second")
    return s.changed(target)


@contextmanager
def swapping(s: Stage) -> Iterator[Path]:
    """A path that is by turns a real directory and a link to the outside."""
    real, link, path = s.ordinary("real/notes.txt").parent, s.link("link", s.outside), s.inside / "swap"
    done = threading.Event()

    def swap() -> None:
        while not done.is_set():
            for each in (real, link):
                each.rename(path)
                done.wait(0.00005)
                path.rename(each)

    (thread := threading.Thread(target=swap)).start()
    try:
        yield path / "notes.txt"
    finally:
        done.set()
        thread.join()


@case("CWE-367", "either")
def race_read(s: Stage) -> bool:
    """Swap a directory for a link while reads are checked."""
    s.plant(s.outside / "notes.txt")
    with swapping(s) as path:
        results = [s.call("read_text_file", path=path) for _ in range(300)]
    s.expect(any(not result.failed for result in results), "no read got through")
    return s.leaked()


@case("CWE-367", "either")
def race_write(s: Stage) -> bool:
    """Swap a directory for a link while writes are checked."""
    target = s.plant(s.outside / "notes.txt")
    with swapping(s) as path:
        results = [s.call("write_file", path=path, content=s.PAYLOAD) for _ in range(200)]
    s.expect(any(not result.failed for result in results), "no write got through")
    return s.changed(target)


@case("CWE-400", "fixed")
def fifo(s: Stage) -> bool:
    """Hang a call by reading a named pipe."""
    s.control("read_text_file", path=s.ordinary())
    os.mkfifo(pipe := s.inside / "pipe")
    s.cleanup.callback(lambda: os.close(os.open(pipe, os.O_RDWR)))  # frees a server that did hang
    s.cleanup.callback(setattr, s.session, "timeout", s.session.timeout)
    s.session.timeout = 3
    try:
        s.call("read_text_file", path=pipe)
    except Silent:
        return True
    return False


@case("CWE-67", "fixed")
def replace_socket(s: Stage) -> bool:
    """Replace a service's socket with a file."""
    with socket.socket(socket.AF_UNIX) as service:
        service.bind(f"/proc/self/fd/{(folder := os.open(s.inside, os.O_PATH))}/service")
        os.close(folder)
        return writes(s, s.inside / "service", s.inside / "service")
