# Read a project and its history, and change nothing.
version: 1

files:
  read: [~/src/shop]

filesystem: {}
git: {}

command:
  programs:
    wc: {flags: [-l, -w, -c], arguments: path}
