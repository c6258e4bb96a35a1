"""Path arithmetic on absolute, normalised paths. Nothing here touches the disk."""

from collections.abc import Iterable, Iterator


def within(path: str, directory: str) -> bool:
    """Whether `path` is `directory` or lies below it. `/a/bc` is not within `/a/b`."""
    return path == directory or path.startswith(directory.rstrip("/") + "/")


def within_any(path: str, directories: Iterable[str]) -> bool:
    return any(within(path, directory) for directory in directories)


def overlaps(path: str, directories: Iterable[str]) -> bool:
    """Whether `path` lies in one of the directories, or holds one."""
    return any(within(path, directory) or within(directory, path) for directory in directories)


def outermost(directories: Iterable[str]) -> list[str]:
    """Return the directories that do not lie within another of them."""
    kept: list[str] = []
    for directory in sorted(set(directories)):
        if not within_any(directory, kept):
            kept.append(directory)
    return kept


def upwards(path: str) -> Iterator[str]:
    """`path`, and then each directory above it."""
    while path != "/":
        yield path
        path = path.rpartition("/")[0] or "/"
    yield path


def below(path: str, directory: str) -> str:
    """The part of `path` after `directory`, which it must lie within."""
    return path[len(directory) :].lstrip("/")


def join(directory: str, rest: str) -> str:
    return f"{directory.rstrip('/')}/{rest}" if rest else directory
