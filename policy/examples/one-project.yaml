# Edit one project, and read some notes beside it.
version: 1

files:
  write: [~/src/shop]
  read: [~/notes]
  hide: [secrets/, "*.sqlite"]
  protect: [migrations/]

filesystem: {}

tools:
  deny: [delete_file]
