# Where people keep toolchains. knowledge.py explains the keys.

managers:
  pyenv:
    root: [$PYENV_ROOT, ~/.pyenv]
    installs: versions/*
    shims: shims
    version: versions/$version
    pins: [$PYENV_VERSION, ".python-version#", "$root/version#"]
  nodenv:
    root: [$NODENV_ROOT, ~/.nodenv]
    installs: versions/*
    shims: shims
    version: versions/$version
    pins: [$NODENV_VERSION, ".node-version#", "$root/version#"]
  asdf:
    root: [$ASDF_DATA_DIR, ~/.asdf]
    installs: installs/*/*
    shims: shims
    version: installs/$tool/$version
    pins: [".tool-versions#*", "~/.tool-versions#*"]
  mise:
    root: [$MISE_DATA_DIR, $XDG_DATA_HOME/mise]
    installs: installs/*/*
    shims: shims
    version: installs/$tool/$version
    pins:
      - mise.local.toml#tools.*
      - mise.toml#tools.*
      - .mise.toml#tools.*
      - .config/mise.toml#tools.*
      - .tool-versions#*
      - $XDG_CONFIG_HOME/mise/config.toml#tools.*
  nvm:
    root: [$NVM_DIR, ~/.nvm]
    installs: versions/node/*
  sdkman:
    root: [$SDKMAN_DIR, ~/.sdkman]
    installs: candidates/*/*
  uv's Pythons:
    root: [$UV_PYTHON_INSTALL_DIR, $XDG_DATA_HOME/uv/python]
    installs: "*"
    serves: ["*/uv"]
    read: [.]
    env: {UV_PYTHON_INSTALL_DIR: $root}
  rustup:
    root: [$RUSTUP_HOME, ~/.rustup]
    serves: ["*/cargo", "*/cargo-*", "*/rustc", "*/rustdoc", "*/rustfmt", "*/rustup"]
    read: [.]
    env: {RUSTUP_HOME: $root, RUSTUP_TOOLCHAIN: $RUSTUP_TOOLCHAIN}
  corepack:
    root: [$COREPACK_HOME, $XDG_CACHE_HOME/node/corepack]
    serves: ["*/corepack/dist/*"]
    read: [.]
    env: {COREPACK_HOME: $root, COREPACK_ENABLE_NETWORK: "0"}
  pip's user site:
    root: [$PYTHONUSERBASE, ~/.local]
    serves: ["*/bin/python", "*/bin/python3*"]
    read: [lib/python3*/site-packages]
    env: {PYTHONUSERBASE: $root}

# How the folder above a program's `bin` is recognised, once the program is trusted. The first that fits decides.
installations:
  virtual environment:   # also the tools of uv and pipx
    marks: [pyvenv.cfg]
    parts: [bin, lib, lib64, pyvenv.cfg]
    starts: bin/python
  Python:
    marks: [bin/python3*, lib/p*3*/os.py]
    parts: [bin, lib, lib64, include, ssl]
  Node.js:
    marks: [bin/node, include/node/node.h]
    parts: [bin, lib, include]
  Go:
    marks: [bin/go, src/runtime, pkg/tool]
    parts: [.]
  JDK:
    marks: [bin/java, release]
    parts: [.]
    env: {JAVA_HOME: $top}
  Maven:   # conf/settings.xml may hold passwords
    marks: [bin/m2.conf]
    parts: [bin, boot, lib, conf/logging]
  Gradle:
    marks: [lib/gradle-launcher-*.jar]
    parts: [bin, lib]
  Rust:
    marks: [bin/rustc, lib/rustlib]
    parts: [bin, lib, libexec]
  Yarn:
    marks: [bin/yarn.js, lib/cli.js]
    parts: [bin, lib, package.json]

bins: [bin, ., "*/bin", "*"]
aliases: {nodejs: node, golang: go}
settings: [etc/npmrc, pip.conf, .condarc, conf/settings.xml, gradle.properties, init.d/*.gradle]

private:
  - ~/.ssh
  - ~/Desktop
  - ~/Documents
  - ~/Downloads
  - $XDG_CACHE_HOME
  - $XDG_CONFIG_HOME
  - $XDG_DATA_HOME
  - $XDG_DATA_HOME/uv/credentials
  - ~/.cargo/credentials.toml
  - $CARGO_HOME/credentials.toml
  - ~/.gradle/gradle.properties
  - $GRADLE_USER_HOME/gradle.properties
  - ~/.m2/settings.xml
  - ~/.npmrc
