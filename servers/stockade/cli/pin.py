"""`stockade policy pin`: a person reads what each third-party tool will tell the model."""

import asyncio

from stockade.calls.questions import legible
from stockade.calls.text import one_line, some_of
from stockade.calls.tool import Denied, Failure
from stockade.cli.common import as_user_errors, confirm, load_policy, say
from stockade.meta_tools.plan import MetaTools
from stockade.registry import SERVERS, enabled_servers
from stockade.wrapped.bypasses import bypasses
from stockade.wrapped.connection import Connection
from stockade.wrapped.definitions import KINDS, Pin, Pins, difference, layered_pins, without_inherited, write_pins
from stockade.wrapped.listing import Listing
from stockade.wrapped.offers import Offers, offered_name
from stockade_policy.loading.load import pins_path
from stockade_policy.policy import Policy
from stockade_sandbox.diagnose import SandboxError


async def _listing(connection: Connection) -> Listing:
    try:
        return await connection.ready()
    except (Failure, Denied, SandboxError) as error:
        raise Failure(connection.explained(error)) from None
    finally:
        await connection.stop()


async def _ask_all(policy: Policy) -> list[tuple[Connection, Listing] | Failure]:
    """The servers start side by side. Their answers are in the policy's order."""

    async def ask(server: str) -> tuple[Connection, Listing] | Failure:
        if problem := policy.out_of_service.get(f"servers.{server}"):
            return Failure(f"The server '{server}' is out of service: {problem}")
        try:
            connection = Connection(server, policy)
            return connection, await _listing(connection)
        except Failure as failure:
            return failure

    return await asyncio.gather(*map(ask, policy.document.servers))


def _own_tools(policy: Policy) -> set[str]:
    return {*MetaTools.tools, *(tool for name in enabled_servers(policy) for tool in SERVERS[name].tools.split())}


def _review(title: str, old: Pin | None, new: Pin) -> None:
    say(one_line(f"{title} ({'changed' if old else 'new'})"), "cyan")
    say(f"{legible(difference(old, new))}\n")


def _pin_server(connection: Connection, listing: Listing, pins: Pins, taken: set[str], *, ask: bool) -> None:
    """`taken` has the names of the tools that come before this server's, and gains its own."""
    server = connection.name
    for name, why in listing.unusable.items():
        say(f"{server}: {name} is left out: {why}.", "yellow")
    for note, names in listing.notes.items():
        say(one_line(f"{server}: {note}: {some_of(names, 5)}."), "yellow")
    resources = []
    for kind in KINDS:
        kept, current = pins.of(kind, server), listing.pins[kind]
        for name in kept.keys() - current.keys():
            del kept[name]
        owners: dict[str, str] = {}  # of each name that is offered
        for name, new in sorted(current.items(), key=lambda item: item[0] not in kept):
            offered = offered_name(connection, name)
            old = kept.get(name)
            if kind == "tools" and offered in taken:
                say(f"{offered} is left out: another tool has that name. Set {connection.key}.prefix.", "yellow")
                kept.pop(name, None)
            elif kind in ("tools", "prompts") and owners.setdefault(offered, name) != name:
                say(one_line(f"{server}: {name} is left out: {owners[offered]} is offered as {offered} too."), "yellow")
                kept.pop(name, None)
            elif old == new:
                continue
            elif kind in ("resources", "templates"):
                _review(f"the resource {name}", old, new)
                resources.append((kept, name, new))
            else:
                titles = {"tools": offered, "prompts": f"the prompt {offered}"}
                _review(titles.get(kind, f"the instructions of {server}"), old, new)
                if not ask or confirm("Offer it to the model?"):
                    kept[name] = new
    if resources and (not ask or confirm(f"Offer these {len(resources)} resources to the model?")):
        for kept, name, new in resources:
            kept[name] = new
    taken.update(offered_name(connection, name) for name in pins.of("tools", server))

    counts = {
        kind: sum(name in kept and kept[name].holds_for(new) for name, new in listing.pins[kind].items())
        for kind, kept in ((kind, pins.of(kind, server)) for kind in KINDS)
    }
    others = ", ".join(f"{kind}: {count}" for kind, count in counts.items() if count and kind != "tools")
    matching = len(listing.pins["tools"]) + len(listing.left_out.get("tools", ()))
    tools = f"{counts['tools']} of the {matching} tools that match {connection.key}.tools"
    say(one_line(f"{server}: {tools} are pinned.{f' Also pinned: {others}.' if others else ''}"))


def pin_all(policy: Policy, *, ask: bool) -> bool:
    """Whether every server answered."""
    path, *inherited = map(pins_path, policy.sources)
    pins = layered_pins([path, *inherited])
    taken = _own_tools(policy)
    well = True
    for answer in asyncio.run(_ask_all(policy)):
        if isinstance(answer, Failure):
            say(str(answer), "red")
            well = False
            continue
        connection, listing = answer
        _pin_server(connection, listing, pins, taken, ask=ask)
        offers = Offers(connection, pins)
        for warning in bypasses(offers):
            say(f"Warning: {warning}", "yellow")
        if misspelt := offers.misspelt:
            say(f"{misspelt.rule}: {misspelt.reason}. {misspelt.instead}", "red")
            well = False
    try:
        write_pins(path, without_inherited(pins, layered_pins(inherited)))
    except OSError as error:
        raise Failure(f"{path} cannot be written: {error.strerror}.") from None
    return well


def pin(file: str, yes: bool) -> None:
    with as_user_errors():
        if not (policy := load_policy(file)).document.servers:
            raise Failure("The policy has no `servers`, so there is nothing to pin.")
        raise SystemExit(0 if pin_all(policy, ask=not yes) else 1)
