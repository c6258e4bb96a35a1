"""Taking a guard out from the outside, so that the product needs no switch for it."""


def substitute(owner: object, name: str, stand_in: object) -> None:
    getattr(owner, name)  # a guard that has been renamed must not stay on unnoticed
    setattr(owner, name, stand_in)


def nothing(*arguments: object, **options: object) -> None:
    """In place of a check."""
