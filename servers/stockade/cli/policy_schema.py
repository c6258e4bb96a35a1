"""`stockade policy schema`."""

import json

import click

from stockade_policy.schema import json_schema


def schema() -> None:
    click.echo(json.dumps(json_schema(), indent=1))
