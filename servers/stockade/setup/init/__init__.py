"""The first policy of a project. It is made outside any sandbox, so it runs nothing that the project holds."""

from stockade.setup.init.policy import draft
from stockade.setup.init.repository import ignore_itself
from stockade.setup.init.rules import rule_for

__all__ = ["draft", "ignore_itself", "rule_for"]
