"""Each tool and each command has a row in `bench/speed.py`. Nothing is timed here."""

from collections import Counter

import click

from speed_rows import ROWS
from speed_rows.cli import NOT_TIMED
from stockade.cli.main import main
from stockade.registry import installation

COVERED = {row.covers for row in ROWS}


def commands(command=main, name="stockade"):
    if not isinstance(command, click.Group):
        return {name}
    context = click.Context(command)
    below = (commands(command.get_command(context, word), f"{name} {word}") for word in command.list_commands(context))
    return set().union(*below)


def test_each_tool_has_a_row_over_both_transports():
    tools = installation().tools
    assert {"git_commit", "read_result"} <= tools
    for transport in ("stdio", "http"):
        assert tools - {row.covers for row in ROWS if transport in row.transports} == set()


def test_each_command_has_a_row_or_a_reason():
    assert "stockade policy check" in commands()
    assert commands() - COVERED == set(NOT_TIMED)


def test_no_two_rows_have_one_name():
    assert [name for name, count in Counter(row.name for row in ROWS).items() if count > 1] == []
