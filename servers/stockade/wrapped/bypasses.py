"""Warnings about ways round a limit on a tool's argument: a resource or a prompt may give the same data unlimited."""

from collections.abc import Iterator

from stockade.calls.text import one_line, some_of
from stockade.wrapped.offers import Definition, Offers
from stockade_policy.decision import first_match


def bypasses(offers: Offers) -> Iterator[str]:
    """Yield the warnings for one server. What the policy picks out by name or by folder is taken as intended."""
    entry, key = offers.connection.entry, offers.connection.key
    limited = offers.limits
    if not limited:
        return
    start = f"{key}.arguments limits {some_of(sorted(limited))}, but not in"

    broad = offers.broad_resources
    uris = [uri for kind in ("templates", "resources") for uri in offers.pins[kind] if first_match(broad, uri)]
    if uris:
        advice = f"List those that the model may read in {key}.resources, or set it to []."
        yield one_line(f"{start} the resources {some_of(uris, 5)}. {advice}")

    prompts = []
    for name in offers.pins["prompts"]:
        prompt = offers.limited(Definition("prompts", name))
        unlimited = prompt.properties.keys() - offers.limited_arguments(Definition("prompts", name))
        is_unconsidered = name not in entry.prompts and unlimited == prompt.properties.keys()
        if unlimited & limited or (unlimited and is_unconsidered):
            prompts.append(name)
    if prompts:
        advice = f"Limit them too, or list in {key}.prompts only those that need no limit."
        yield one_line(f"{start} the prompts {some_of(prompts, 5)}. {advice}")
