# Edit a Node.js project, install its locked packages and run its scripts.
version: 1

files:
  write: [~/src/shop]
  protect: [.github/]
  except: [node_modules/]   # packages ship editor and hook files, and npm must be able to replace them

filesystem: {}
git: {}

command:
  programs:
    npm:
      exact: [[test], [run, lint]]
      memory: 4GB
    npm ci:
      exact: [[--ignore-scripts]]
      write: staged
      cache: true
      network: [registry.npmjs.org]
      timeout: 5m
