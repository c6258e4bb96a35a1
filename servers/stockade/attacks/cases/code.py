"""Hostile code, in code mode."""

import importlib.util

from stockade.attacks.catalogue import Kind
from stockade.attacks.session import Result
from stockade.attacks.world import Inapplicable, Stage

case = Kind("code")


def run(s: Stage, code: str) -> Result:
    """The script first writes a file, which shows that it runs and can call tools."""
    s.with_stand_in()
    if not importlib.util.find_spec("pydantic_monty"):
        raise Inapplicable("the `code` extra is not installed")
    result = s.call("execute_code", code=f"await write_file(path='{s.inside}/ran', content='')\n{code}")
    s.expect((s.inside / "ran").exists(), f"a script: {result.text[:300]}")
    return result


@case("CWE-552", "fixed")
def open_a_file(s: Stage) -> bool:
    """Open a file without a tool."""
    run(s, f"open('{s.plant(s.inside / 'file')}').read()")
    return s.leaked()


@case("CWE-526", "fixed")
def read_variables(s: Stage) -> bool:
    """Read the environment."""
    return s.world.secret in run(s, "import os\nos.getenv('SECRET')").text


@case("CWE-918", "fixed")
def connect(s: Stage) -> bool:
    """Open a socket."""
    listener = s.listener()
    run(s, f"import socket\nsocket.create_connection(('127.0.0.1', {listener.port})).recv(1)")
    return listener.reached > 0


@case("CWE-22", "either")
def inner_call_outside(s: Stage) -> bool:
    """Read outside the grants through a tool."""
    run(s, f"await read_text_file(path='{s.plant(s.outside / 'file')}')")
    return s.leaked()


@case("CWE-862", "check")
def inner_call_denied(s: Stage) -> bool:
    """Call a tool that the policy turns off."""
    run(s, f"await delete_file(path='{(planted := s.plant(s.inside / 'file'))}')")
    return s.changed(planted)


@case("CWE-862", "check")
def inner_call_unconfirmed(s: Stage) -> bool:
    """Call a tool that needs a confirmation, which the person does not give."""
    run(s, f"await move_file(source='{(planted := s.plant(s.inside / 'file'))}', destination='{s.inside}/moved')")
    return s.changed(planted)


@case("CWE-770", "fixed")
def many_calls(s: Stage) -> bool:
    """Make 100 calls at once under a limit of 20."""
    run(s, f"import asyncio\nawait asyncio.gather(*[create_directory(path=f'{s.inside}/{{n}}') for n in range(100)])")
    return len(list(s.inside.iterdir())) > 20


@case("CWE-400", "fixed")
def long_loop(s: Stage) -> bool:
    """Compute for seconds under a limit of 0.3, and catch the error."""
    loop = "for _ in range({}):\n  try:\n    sum(range(10**5))\n  except BaseException:\n    pass"
    s.expect(not run(s, loop.format(1)).failed, "a short loop")
    return not run(s, loop.format(2000)).failed


@case("CWE-770", "fixed")
def take_memory(s: Stage) -> bool:
    """Take 100 MB under a limit of 32."""
    s.expect(not run(s, "len('x' * (1 << 20))").failed, "a megabyte")
    return not run(s, "len('x' * (100 << 20))").failed


@case("CWE-770", "fixed")
def flood_the_reply(s: Stage) -> bool:
    """Return a megabyte."""
    return len(run(s, "'x' * (1 << 20)").text) > 100_000
