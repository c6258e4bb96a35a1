# Edit a Python project, run its tests and linter, and push to branches for review.
version: 1

files:
  write: [~/src/shop]
  protect: [.github/, .venv/]   # your CI and your shell run what is in these

filesystem: {}

git:
  remotes:
    - {url: "git@github.com:acme/shop", push: [agent/*]}

command:
  programs:
    pytest:
      flags: [-q, -x, -v]
      options: {-k: text, --maxfail: integer}
      arguments: path
      path: [.venv/bin]
      read: [~/.local/share/uv/python]   # where .venv/bin/python leads
      examples: {allow: [[-q, -k, price]], deny: [[-p, plugin]]}
    ruff check:
      flags: [--fix]
      arguments: path
      path: [.venv/bin]
      write: staged
