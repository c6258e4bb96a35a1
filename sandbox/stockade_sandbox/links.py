"""Resolves symbolic links one name at a time, so that every step of a path can be judged, not only its end."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

MAX_LINKS = 40

Links = tuple[tuple[str, str], ...]  # each link, and its text


class Route(NamedTuple):
    end: str
    steps: tuple[str, ...]  # every path that was looked up on the way
    links: Links
    stopped: bool  # it led into a folder that must not be looked into, so `end` is resolved only that far


def _is_inside_any(path: str, folders: Sequence[str]) -> bool:
    return any(path == folder or path.startswith(folder.rstrip("/") + "/") for folder in folders)


def follow(path: str, stop_at: Sequence[str] = (), readlink: Callable[[str], str] = os.readlink) -> Route:
    """Resolve an absolute path, which need not exist. No name inside one of `stop_at` is looked up."""
    reached = "/"
    remaining_names = path.split("/")[::-1]
    steps: list[str] = []
    links: list[tuple[str, str]] = []
    while remaining_names and len(links) <= MAX_LINKS:
        name = remaining_names.pop()
        if name in ("", "."):
            continue
        if name == "..":
            reached = os.path.dirname(reached)
            continue
        step = os.path.join(reached, name)
        if _is_inside_any(reached, stop_at):
            return Route(
                os.path.join(step, *filter(None, reversed(remaining_names))), tuple(steps), tuple(links), stopped=True
            )
        steps.append(step)
        try:
            text = readlink(step)
        except (OSError, ValueError):
            reached = step
            continue
        links.append((step, text))
        remaining_names += text.split("/")[::-1]
        if text.startswith("/"):
            reached = "/"
    if len(links) > MAX_LINKS:  # a loop of links: nothing can be opened through it
        reached = links[-1][0]
    return Route(reached, tuple(steps), tuple(links), _is_inside_any(reached, stop_at))


def trace(paths: Iterable[str], stop_at: Sequence[str] = ()) -> tuple[tuple[str, ...], Links]:
    """The real paths, and each symbolic link on the way to them."""
    routes = [follow(path, stop_at) for path in paths]
    ends = dict.fromkeys(route.end for route in routes)
    links = dict.fromkeys(link for route in routes for link in route.links)
    return tuple(ends), tuple(links)


def trusted_folders(search: Iterable[str], untrusted: Sequence[str]) -> list[str]:
    """The entries of a PATH that the model cannot write. A relative one would mean the working directory."""
    return [folder for folder in search if os.path.isabs(folder) and not follow(folder, untrusted).stopped]


def trusted_program(name: str, search: Iterable[str], untrusted: Sequence[str]) -> str | None:
    """The first program of that name that does not lie in, or lead through, a folder that the model can write."""
    for folder in filter(os.path.isabs, search):
        path = os.path.join(folder, name)
        if not follow(path, untrusted).stopped and os.path.isfile(path) and os.access(path, os.X_OK):
            return path
    return None
