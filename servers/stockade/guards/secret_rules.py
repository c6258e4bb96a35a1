"""The rules that hide a file for its content. Only workers need `secret_files.py`, which applies them."""

PRIVATE_KEY = "builtin.hide[an uncommitted private key]"
LOGIN = "builtin.hide[a registry login]"
POLICY = "builtin.hide[a policy with a credential]"
UNCHECKED = "builtin.hide[a file that cannot be checked for secrets]"
VARIABLES = "builtin.hide[a variant of .env]"
RULES = (PRIVATE_KEY, LOGIN, POLICY, UNCHECKED, VARIABLES)
