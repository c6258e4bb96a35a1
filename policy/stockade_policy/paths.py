"""Path arithmetic on absolute, normalised paths. Nothing here touches the disk."""


def within(path: str, directory: str) -> bool:
    """Whether `path` is `directory` or lies below it. `/a/bc` is not within `/a/b`."""
    return path == directory or path.startswith(directory.rstrip("/") + "/")


def below(path: str, directory: str) -> str:
    """The part of `path` after `directory`, which it must lie within."""
    return path[len(directory) :].lstrip("/")


def join(directory: str, rest: str) -> str:
    return f"{directory.rstrip('/')}/{rest}" if rest else directory
