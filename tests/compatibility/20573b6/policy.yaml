version: 1
files:
  write: [project]
  read: notes
  hide: [secrets/, "*.sqlite", "!public.sqlite"]
  protect: [migrations/]
  except: [.env.test]
filesystem: {}
git:
  protected_branches: [main]
  remotes:
    - {url: "https://git.example.invalid/acme/*", push: [agent/*], force: confirm}
postgres:
  databases:
    shop:
      url: ${SHOP_URL}
      max_rows: 100
      timeout: 10s
      tables: [public.*]
      hide_tables: [public.sessions]
      hide_columns: [public.users.password_hash]
      row_filters: {public.orders: "region = 'EU'"}
      enforce: database
      functions: [public.answer]
      allow_privileged_role: no
      queries:
        get_order:
          description: One order by its id.
          sql: select id, region from orders where id = %(id)s
          parameters: {id: integer}
      writes: {url: "${WRITER_URL}", tables: [public.notes], max_affected_rows: 5}
command:
  programs:
    sh: {options: {-c: text}, write: true}
    echo: {exact: [[hello]]}
    head:
      flags: [-q]
      options: {-n: integer, -c: [1, 2], --lines: {matches: "[0-9]"}}
      arguments: path
      examples: {allow: [[-q, a.txt]], deny: [[-z]]}
servers:
  other:
    command: ["${PYTHON}", "${ROOT}/code/server.py"]
    read: [code]
    tools: [act, long]
tools:
  confirm: [delete_file]
audit:
  path: log/audit.jsonl
http:
  users:
    # The token is the name.
    alice: {token_sha256: 2bd806c97f0e00af1a1fc3328fa763a9269723c8db8fac4f93af71db186d6e90}
  oauth: {issuer: "${ISSUER}", audience: "https://stockade.example/mcp"}
