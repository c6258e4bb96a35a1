"""A module for a sandbox, which runs the Python code on its standard input."""

import sys
import traceback


def main():
    try:
        exec(sys.stdin.read(), {})  # noqa: S102
    except Exception:
        traceback.print_exc()
    sys.stdout.flush()
