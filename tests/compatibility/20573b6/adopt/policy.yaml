# Made by `stockade adopt` for files in @ROOT@/client.json.
version: 1

files:
  write: ["@ROOT@/project"]
  read: []
  # hide: [secrets/]         # besides .env, keys and the like
  # protect: [migrations/]   # read, never written

filesystem: {}

tools:
  deny: [delete_file]   # the reference server has no such tool
