"""The PostgreSQL worker without its checks, so that the database role can be tried alone."""

from stockade.postgres.worker import judge, login, session, syntax
from stockade.postgres.worker import main as real


def main() -> None:
    # The statement check.
    syntax.read = lambda sql: syntax.Statement("", sql, {})
    judge.judge = lambda session, statement: {}
    # The login check.
    login.check = lambda ask, setup: login.Login()
    # The read-only transaction.
    session.BEGIN_READ = "BEGIN READ WRITE"
    session.END_READ = [("COMMIT AND CHAIN", ()), *session.CLEAN_UP]
    real.main()
