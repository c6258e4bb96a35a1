"""The PostgreSQL worker without its checks, so that the database role can be tried alone."""

from stockade.attacks.substitute import substitute
from stockade.postgres import syntax
from stockade.postgres.reach.walk import Reach
from stockade.postgres.worker import judge, login, session
from stockade.postgres.worker import main as real


def main() -> None:
    # The statement check.
    substitute(syntax, "read", lambda sql: syntax.Statement("", sql, {}))
    substitute(judge, "judge", lambda session, statement: ({}, Reach()))
    # The login check.
    substitute(login, "check", lambda ask, setup, objects: login.Login())
    # The read-only transaction.
    substitute(session, "BEGIN_READ", "BEGIN READ WRITE")
    substitute(session, "END_READ", ("COMMIT AND CHAIN", ()))
    real.main()
