# Edit a Node.js project, install its packages, and run its scripts and its development server.
# `stockade policy init` writes the `command` section for your own project and machine.
version: 1

files:
  write: [~/src/shop]
  protect: [.github/]

filesystem: {}
git: {}

command:
  programs:   # these run the project's code, so their sandbox is the boundary
    npm: &npm
      arguments: any
      write: staged
      cache: true
      memory: 8GB
      timeout: 15m
      stores: [~/.npm/_cacache]   # read from yours; what it writes there goes to a private copy
      env: {npm_config_cache: ~/.npm, npm_config_logs_dir: /tmp}
    npm ci: &install
      <<: *npm
      network: [registry.npmjs.org]
    npm install: *install
    npm run dev:
      <<: *npm
      ports: [5173]   # start it with `background: true`
      timeout: 8h
