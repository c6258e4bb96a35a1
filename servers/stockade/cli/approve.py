"""`stockade approve`: a person answers the questions that a client could not put to them."""

import shutil
import sys
import time

import click

from stockade.calls.questions import legible
from stockade.calls.text import one_line
from stockade.cli.common import UserError, as_user_errors, load_policy, say
from stockade.monitor.asking.question_stores import Waiting
from stockade.monitor.asking.waiting import waiting


def _show(each: Waiting) -> None:
    question = each.question
    when = time.strftime("%H:%M:%S", time.localtime(each.asked))
    heading = [one_line(f"{when}  {question.user} called {question.tool} (rule: {question.rule})")]
    if question.policy_file:
        heading.append(one_line(f"under {question.policy_file}"))
    if question.folders:
        heading.append(one_line(f"in {', '.join(question.folders)}"))
    if question.groups:
        heading.append(one_line(f"as a member of {', '.join(question.groups)}"))
    # The bar keeps the model's text apart from ours.
    lines = [f"| {line}" for line in legible(question.text).split("\n")]
    text = "\n".join([*(click.style(line, "cyan") for line in heading), *lines])
    columns, rows = shutil.get_terminal_size()
    if sum(len(line) // columns + 1 for line in (*heading, *lines)) < rows:
        click.echo(text)
    else:  # its start would scroll away
        click.echo_via_pager(text)


def approve(policy_file: str | None) -> None:
    if not sys.stdin.isatty():
        raise UserError("This asks a person, so it needs a terminal.")
    with as_user_errors():
        questions = waiting(load_policy(policy_file))
    if not questions:
        say("No call waits.")
    for each in questions:
        _show(each)
        agreed = click.confirm("Allow this once?")
        try:
            with as_user_errors():
                each.answer(agreed)
        except FileNotFoundError:
            say("It waits no more. Have the call made again.", "yellow")
        else:
            say("Allowed. Have the same call made again within ten minutes." if agreed else "Refused.")
        say()
