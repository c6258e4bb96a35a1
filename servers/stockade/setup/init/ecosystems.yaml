# What each ecosystem needs. knowledge.py explains the keys. Within a language, the first that fits a project wins.

shared:
  python: &python
    language: python
    uses: [.venv/bin/python, venv/bin/python, python3]
    bins: [.venv/bin, venv/bin]
    protect: [.venv, venv]
    python_runners: [python, python3, uv run, uv run python, poetry run python]
    tools:
      pytest: {signs: [pytest.ini, conftest.py, tests]}
      python: {signs: [.]}
      python3: {signs: [.]}
      coverage: {}
      ruff: {signs: [ruff.toml, .ruff.toml]}
      black: {}
      isort: {}
      flake8: {signs: [.flake8]}
      pylint: {signs: [.pylintrc]}
      mypy: {signs: [mypy.ini, .mypy.ini]}
      pyright: {signs: [pyrightconfig.json], uses: [node]}
      ty: {}
    members: [pyproject.toml#tool.uv.workspace.members]
    declared:
      - pyproject.toml#build-system.requires
      - pyproject.toml#project.dependencies
      - pyproject.toml#project.optional-dependencies.*
      - pyproject.toml#dependency-groups.*
      - pyproject.toml#tool.*
      - pyproject.toml#tool.uv.dev-dependencies
      - pyproject.toml#tool.poetry.*dependencies.*
      - pyproject.toml#tool.poetry.group.*.dependencies.*
      - requirements.txt#*
      - requirements-dev.txt#*
      - requirements-test.txt#*
      - requirements/dev.txt#*
    versions_from_git: [setuptools-scm, hatch-vcs, versioningit, poetry-dynamic-versioning, uv-dynamic-versioning]

  node: &node
    language: node
    named_by: [package.json#packageManager, package.json#devEngines.packageManager.name]
    uses: [node]
    bins: [node_modules/.bin]
    tools:
      node: {signs: [.]}
      vitest: {}
      jest: {}
      mocha: {}
      eslint: {}
      prettier: {}
      biome: {package: "@biomejs/biome"}
      tsc: {package: typescript}
    members: [package.json#workspaces, package.json#workspaces.packages, pnpm-workspace.yaml#packages]
    declared: [package.json#dependencies.*, package.json#devDependencies.*]
    scripts: [package.json#scripts.*]
    read: [$NODE_EXTRA_CA_CERTS]
    memory: 8GB

  npmrc: &npmrc [$npm_config_registry, $NPM_CONFIG_REGISTRY, .npmrc#registry, ~/.npmrc#registry]
  scopes: &scopes
    sources: [".npmrc#@*:registry", "~/.npmrc#@*:registry"]
    every: true
    variables: [npm_config_$key]

  # The JVM ignores the proxy variables.
  java-proxy: &java-proxy
    JAVA_TOOL_OPTIONS: >-
      -Dhttps.proxyHost=$proxy_host -Dhttps.proxyPort=$proxy_port -Daether.connector.http.useSystemProperties=true

ecosystems:
  uv:
    <<: *python
    signs: [uv.lock, uv.toml, pyproject.toml#tool.uv, .venv/pyvenv.cfg#uv]
    programs: [uv]
    install: [uv sync, uv add, uv remove, uv lock, uv venv, uv pip]
    places:
      cache: [$UV_CACHE_DIR, $XDG_CONFIG_HOME/uv/uv.toml#cache-dir, $XDG_CACHE_HOME/uv]
    stores: [$cache]
    read: [$SSL_CERT_FILE]
    env:
      PYTHONPYCACHEPREFIX: $sandbox_home/pycache
      UV_CACHE_DIR: $cache
      UV_LINK_MODE: copy
      UV_NO_SYNC: "1"   # `uv run` may not write the environment
    install_env: {UV_NO_SYNC: "0"}
    offline: {UV_OFFLINE: "1"}
    online: {UV_OFFLINE: "0", SSL_CERT_FILE: $SSL_CERT_FILE}
    registries:
      - sources:
          - $UV_DEFAULT_INDEX
          - $UV_INDEX_URL
          - uv.toml#index.default=true.url
          - uv.toml#index-url
          - pyproject.toml#tool.uv.index.default=true.url
          - pyproject.toml#tool.uv.index-url
          - $XDG_CONFIG_HOME/uv/uv.toml#index.default=true.url
          - $XDG_CONFIG_HOME/uv/uv.toml#index-url
        default: [pypi.org]
        variables: [UV_INDEX_URL]   # `uv add` would write UV_DEFAULT_INDEX into pyproject.toml
      - sources:
          - $UV_INDEX
          - $UV_EXTRA_INDEX_URL
          - uv.toml#index.default!=true.url
          - pyproject.toml#tool.uv.index.default!=true.url
          - pyproject.toml#tool.uv.extra-index-url
          - $XDG_CONFIG_HOME/uv/uv.toml#index.default!=true.url
          - $XDG_CONFIG_HOME/uv/uv.toml#extra-index-url
        every: true
        variables: [UV_EXTRA_INDEX_URL]

  poetry:
    <<: *python
    signs: [poetry.lock, pyproject.toml#tool.poetry]
    programs: [poetry]
    install: [poetry install, poetry sync, poetry add, poetry remove, poetry lock, poetry update]
    places:
      cache: [$POETRY_CACHE_DIR, $XDG_CONFIG_HOME/pypoetry/config.toml#cache-dir, $XDG_CACHE_HOME/pypoetry]
      environment: [$project/.venv/, $cache/virtualenvs/*-$project_hash-py*]
    uses: [$environment/bin/python, python3]
    bins: [$environment/bin, .venv/bin]
    stores: [$cache/cache, $cache/artifacts, $environment]
    read: [$REQUESTS_CA_BUNDLE]
    env:
      PYTHONPYCACHEPREFIX: $sandbox_home/pycache
      POETRY_CACHE_DIR: $cache
      POETRY_KEYRING_ENABLED: "false"
      POETRY_VIRTUALENVS_IN_PROJECT: "true"
      VIRTUAL_ENV: $environment
    online: {REQUESTS_CA_BUNDLE: $REQUESTS_CA_BUNDLE}
    registries:
      - sources: [pyproject.toml#tool.poetry.source.priority!=explicit.priority!=supplemental.url]
        default: [pypi.org]
      - {sources: [pyproject.toml#tool.poetry.source.url], every: true}

  pip:
    <<: *python
    signs: [pyproject.toml, setup.py, setup.cfg, requirements.txt, requirements-dev.txt, pytest.ini, tox.ini, manage.py]
    programs: [python3]
    inside: true
    install: [pip, python -m pip, python3 -m pip, python3 -m venv]
    places:
      cache: [$PIP_CACHE_DIR, $XDG_CACHE_HOME/pip]
    stores: [$cache]
    read: [$PIP_CERT]
    env:
      PYTHONPYCACHEPREFIX: $sandbox_home/pycache
      PIP_CACHE_DIR: $cache
      PIP_DISABLE_PIP_VERSION_CHECK: "1"
    offline: {PIP_RETRIES: "0"}
    online: {PIP_RETRIES: "5", PIP_CERT: $PIP_CERT}
    registries:
      - sources:
          - $PIP_INDEX_URL
          - $XDG_CONFIG_HOME/pip/pip.conf#index-url
          - ~/.pip/pip.conf#index-url
          - /etc/pip.conf#index-url
        default: [pypi.org]
        variables: [PIP_INDEX_URL]
      - sources: [$PIP_EXTRA_INDEX_URL, $XDG_CONFIG_HOME/pip/pip.conf#extra-index-url, "requirements.txt#-*index-url"]
        every: true
        variables: [PIP_EXTRA_INDEX_URL]

  pnpm:
    <<: *node
    signs: [pnpm-lock.yaml, pnpm-workspace.yaml]
    programs: [pnpm]
    install: [pnpm install, pnpm i, pnpm add, pnpm remove, pnpm update]
    script_runners: [pnpm, pnpm run]
    places:
      home: [$PNPM_HOME, $XDG_DATA_HOME/pnpm]
      persons_store:
        - $pnpm_config_store_dir
        - $npm_config_store_dir
        - ~/.npmrc#store-dir
        - $XDG_CONFIG_HOME/pnpm/rc#store-dir
        - $XDG_CONFIG_HOME/pnpm/config.yaml#storeDir
        - $home/store
      store: [node_modules/.modules.yaml#storeDir, $persons_store]   # pnpm refuses any other than the first
    versions_in: {store: [$persons_store, $home/store, .pnpm-store]}   # the last is its choice on another disk
    stores: [$store, $XDG_CACHE_HOME/pnpm]
    env:   # pnpm 11 reads only the second spelling
      npm_config_store_dir: $store
      pnpm_config_store_dir: $store
      npm_config_cache_dir: $XDG_CACHE_HOME/pnpm
      pnpm_config_cache_dir: $XDG_CACHE_HOME/pnpm
    offline: {npm_config_offline: "true", pnpm_config_offline: "true"}
    online: {npm_config_offline: "false", pnpm_config_offline: "false", NODE_EXTRA_CA_CERTS: $NODE_EXTRA_CA_CERTS}
    registries:
      - {sources: *npmrc, default: [registry.npmjs.org], variables: [npm_config_registry, pnpm_config_registry]}
      - *scopes

  yarn:
    <<: *node
    signs: [yarn.lock, .yarnrc.yml]
    programs: [yarn]
    install: [yarn install, yarn add, yarn remove, yarn up, yarn upgrade]
    script_runners: [yarn, yarn run]
    places:
      global: [$YARN_GLOBAL_FOLDER, ~/.yarn/berry]
    stores: [$global, $XDG_CACHE_HOME/yarn]
    env: {YARN_GLOBAL_FOLDER: $global, npm_config_cache_folder: $XDG_CACHE_HOME/yarn}
    offline: {YARN_ENABLE_OFFLINE_MODE: "1"}
    online:
      YARN_ENABLE_OFFLINE_MODE: "0"
      YARN_HTTPS_PROXY: http://$proxy_host:$proxy_port
      NODE_EXTRA_CA_CERTS: $NODE_EXTRA_CA_CERTS
    registries:
      - sources:
          - $YARN_NPM_REGISTRY_SERVER
          - .yarnrc.yml#npmRegistryServer
          - ~/.yarnrc.yml#npmRegistryServer
          - .yarnrc#registry
          - .npmrc#registry
          - ~/.yarnrc#registry
          - ~/.npmrc#registry
        default: [registry.yarnpkg.com, registry.npmjs.org]
        variables: [YARN_NPM_REGISTRY_SERVER, npm_config_registry]
      - {sources: [.yarnrc.yml#npmScopes.*.npmRegistryServer], every: true}
      - *scopes

  npm:
    <<: *node
    signs: [package.json]
    programs: [npm, npx]
    install: [npm install, npm i, npm add, npm ci, npm uninstall, npm update]
    script_runners: [npm run]
    places:
      cache: [$npm_config_cache, $NPM_CONFIG_CACHE, ~/.npmrc#cache, ~/.npm]
    stores: [$cache/_cacache, $cache/_npx]   # the logs beside them may quote a token
    env: {npm_config_cache: $cache, npm_config_logs_dir: /tmp, npm_config_update_notifier: "false"}
    offline: {npm_config_offline: "true"}
    online: {npm_config_offline: "false", NODE_EXTRA_CA_CERTS: $NODE_EXTRA_CA_CERTS}
    registries:
      - {sources: *npmrc, default: [registry.npmjs.org], variables: [npm_config_registry]}
      - *scopes

  cargo:
    language: rust
    signs: [Cargo.toml]
    programs: [cargo]
    uses: [rustc, rustdoc, rustfmt, cargo-fmt, cargo-clippy, clippy-driver, cargo-nextest]
    install: [cargo fetch, cargo add, cargo update]
    places:
      home: [$CARGO_HOME, ~/.cargo]
    settings: [$home/config.toml]
    stores: [$home/registry, $home/git]
    env: {CARGO_HOME: $home}
    memory: 8GB
    offline: {CARGO_NET_OFFLINE: "true"}
    online: {CARGO_NET_OFFLINE: "false"}
    registries:
      - sources: [.cargo/config.toml#source.*.registry, $home/config.toml#source.*.registry]
        default: [index.crates.io]
      - sources: [.cargo/config.toml#registries.*.index, $home/config.toml#registries.*.index]
        every: true

  go:
    language: go
    signs: [go.mod, go.work]
    programs: [go]
    tools:
      gofmt: {signs: [.]}
      goimports: {signs: [.]}
      staticcheck: {signs: [.]}
      golangci-lint: {signs: [.golangci.yml, .golangci.yaml, .golangci.toml]}
    install: [go get, go mod]
    places:
      settings: [$GOENV, $XDG_CONFIG_HOME/go/env]
      gopath: [$GOPATH, $settings#GOPATH, ~/go]
      modules: [$GOMODCACHE, $settings#GOMODCACHE, $gopath/pkg/mod]
      sumdb: [$GOSUMDB, $settings#GOSUMDB]
      unsummed: [$GONOSUMDB, $settings#GONOSUMDB, $GOPRIVATE, $settings#GOPRIVATE]
    stores: [$modules]
    env:
      GOMODCACHE: $modules
      GOFLAGS: -buildvcs=false   # .git is empty in the sandbox
      GOSUMDB: $sumdb
      GONOSUMDB: $unsummed
    memory: 8GB
    offline: {GOPROXY: "off"}
    online: {GOPROXY: "https://proxy.golang.org"}
    registries:
      - {sources: [$GOPROXY, $settings#GOPROXY], default: [proxy.golang.org], variables: [GOPROXY], separator: ","}

  gradle:
    language: java
    signs: [settings.gradle, settings.gradle.kts, build.gradle, build.gradle.kts]
    programs: [gradle]
    wrapper: gradlew
    uses: [$JAVA_HOME/bin/java, java]
    places:
      home: [$GRADLE_USER_HOME, ~/.gradle]
    # The daemon's logs there hold the person's environment, so it gets a folder of its own.
    stores: [$home/caches, $home/wrapper, $home/jdks, $home/native, $home/.tmp, $home/workers, $home/notifications]
    env:
      JAVA_HOME: $JAVA_HOME
      GRADLE_USER_HOME: $home
      GRADLE_OPTS: -Dorg.gradle.daemon=false -Dorg.gradle.daemon.registry.base=/tmp/gradle
    memory: 16GB
    online: *java-proxy
    registries:
      - {sources: [], default: [repo.maven.apache.org, plugins.gradle.org, plugins-artifacts.gradle.org]}

  maven:
    language: java
    signs: [pom.xml]
    programs: [mvn]
    wrapper: mvnw
    uses: [$JAVA_HOME/bin/java, java]
    places:
      repository: [~/.m2/settings.xml#localRepository, ~/.m2/repository]
    stores: [$repository, ~/.m2/wrapper]
    env:
      JAVA_HOME: $JAVA_HOME
      MAVEN_USER_HOME: ~/.m2
      # Without settings.xml, Maven would distrust what it has fetched through a mirror.
      MAVEN_OPTS: -Dmaven.repo.local=$repository -Daether.enhancedLocalRepository.trackingFilename=_stockade
    memory: 16GB
    online: *java-proxy
    registries:
      - {sources: [], default: [repo.maven.apache.org]}
      - sources: [pom.xml#repositories.repository.url, pom.xml#pluginRepositories.pluginRepository.url]
        every: true

  make:
    language: make
    signs: [GNUmakefile, makefile, Makefile]
    programs: [make]
    install: [make install, make deps, make setup, make sync, make bootstrap, make venv]   # those that it has
    recipes: ["**/GNUmakefile", "**/[Mm]akefile", "**/*.mk"]
    memory: 16GB   # a recipe may start a JVM

downloads:
  pypi.org: [files.pythonhosted.org]
  index.crates.io: [static.crates.io]
  proxy.golang.org: [sum.golang.org]
  registry.yarnpkg.com: [registry.npmjs.org]

dev_servers:
  vite: 5173
  next: 3000
  nuxt: 3000
  nuxi: 3000
  astro: 4321
  react-scripts start: 3000
  react-router dev: 5173
  ng serve: 4200
  webpack serve: 8080
  webpack-dev-server: 8080
  parcel: 1234
