"""`stockade token`: a bearer token for an HTTP user."""

import hashlib
import json
import secrets

import click

from stockade.calls.text import one_line
from stockade.cli.common import as_user_errors
from stockade_policy.loading import users


def token(user: str) -> None:
    with as_user_errors():
        users.spelt(user)
    secret = f"stockade_{secrets.token_urlsafe(32)}"
    click.echo(
        f"Give {one_line(user)} this token. It is not stored and cannot be shown again:\n\n  {secret}\n", err=True
    )
    digest = hashlib.sha256(secret.encode()).hexdigest()
    click.echo(
        f'http:\n  users:\n    {json.dumps(user, ensure_ascii=not user.isprintable())}: {{token_sha256: "{digest}"}}'
    )
