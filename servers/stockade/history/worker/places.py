"""Where in a holder each path's new version waits, and its old one goes."""

from collections.abc import Callable, Mapping

from stockade_policy.paths import below, join, upwards

Mirrors = Mapping[str, str]  # for some paths, the place that stands for each and for all that is below it
PlaceOf = Callable[[str], str]


def top_of(path: str, mirrors: Mirrors) -> str:
    return next(above for above in upwards(path) if above in mirrors)


def place_finder(mirrors: Mirrors) -> PlaceOf:
    """Return a function that gives a path's place."""
    folder_places: dict[str, str] = {}

    def place_of(path: str) -> str:
        if path in mirrors:
            return mirrors[path]
        folder, _, name = path.rpartition("/")
        if folder not in folder_places:
            top = top_of(folder or "/", mirrors)
            folder_places[folder] = join(mirrors[top], below(folder, top))
        return f"{folder_places[folder]}/{name}"

    return place_of
