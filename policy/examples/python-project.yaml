# Edit a uv project, run its tests and linter, and push to branches for review.
# `stockade policy init` writes the `command` section for your own project and machine.
version: 1

files:
  write: [~/src/shop]
  protect: [.github/, .venv/]   # your CI and your shell run what is in these

filesystem: {}

git:
  remotes:
    - {url: "git@github.com:acme/shop", push: [agent/*]}

command:
  programs:   # these run the project's code, so their sandbox is the boundary
    pytest: &python
      arguments: any
      write: staged
      cache: true
      timeout: 15m
      path: [.venv/bin]
      read: [~/.local/share/uv/python]   # where .venv/bin/python leads
      env: {PYTHONPYCACHEPREFIX: /run/stockade-home/pycache}
    ruff: *python
    mypy: *python
    uv sync: &install
      <<: *python
      path: [~/.local/bin/uv]   # without the rest of that folder
      unprotect: [.venv]
      stores: [~/.cache/uv]   # read from yours; what it writes there goes to a private copy
      env: {UV_CACHE_DIR: ~/.cache/uv, UV_PYTHON_INSTALL_DIR: ~/.local/share/uv/python, UV_LINK_MODE: copy}
      # network: [pypi.org, files.pythonhosted.org]
    uv add: *install
