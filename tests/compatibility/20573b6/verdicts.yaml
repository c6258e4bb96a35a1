# The keys that policy.yaml leaves out. It is checked and never served.
version: 1
extends: policy.yaml
git:
  filters: [lfs]
  remotes:
    - {url: "https://git.example.invalid/team/*", token_env: TEAM_TOKEN, username: robot}
    - {url: "git@git.example.invalid:team/*", ssh_key: keys/deploy}
command:
  programs:
    make test:
      path: [.venv/bin]
      read: [notes]
      reveal: [.env]
      git: read
      cache: true
      unix_sockets: false
      memory: 2 GB
      scratch: 64MB
      env: {CI: "1", PRICE: "$${NOT_A_VARIABLE}"}
      network: [example.invalid, "*.example.invalid:8443"]
      timeout: 2m
servers:
  unused:
    command: [cat]
    write: [project]
    network: ["example.invalid:443"]
    env: {MODE: quiet}
    sampling: confirm
    cache: true
    memory: 512MB
    timeout: 30
tools:
  deny: [git_re*]
  mode: direct
limits:
  output_chars: 50000
  media_bytes: 2MB
  request_bytes: 8MB
  calls_per_minute: 600
  memory: 1GB
  processes: 256
  timeouts: {quick: 20, long: 100}
  code: {seconds: 10, memory: 128MB, calls: 50, value_chars: 100000}
  tool_tokens: 100000
audit: {arguments: none, max_bytes: 10MB, keep: 2}
http:
  users:
    bob:
      tools: [read_*, query]
      databases: {shop: "${SHOP_URL}"}
      writers: {shop: "${WRITER_URL}"}
  oauth: {issuer: "${ISSUER}", audience: stockade, jwks_uri: "${ISSUER}/keys", claim: email}
  hosts: [mcp.example.invalid]
  origins: ["https://app.example.invalid"]
  tls: {certificate: keys/cert.pem, key: keys/key.pem}
  idle: 5m
sandbox: true
tests:
  - {tool: read_text_file, arguments: {path: a.txt}, expect: allow}
  - {tool: read_text_file, arguments: {path: .env}, expect: deny}
  - {tool: read_text_file, arguments: {path: .env.test}, expect: allow}
  - {tool: read_text_file, arguments: {path: secrets/key}, expect: deny}
  - {tool: read_text_file, arguments: {path: private.SQLITE}, expect: deny}
  - {tool: read_text_file, arguments: {path: public.sqlite}, expect: allow}
  - {tool: read_text_file, arguments: {path: migrations/1.sql}, expect: allow}
  - {tool: read_text_file, arguments: {path: ../notes/n.txt}, expect: allow}
  - {tool: read_text_file, arguments: {path: ../outside/o.txt}, expect: deny}
  - {tool: write_file, arguments: {path: new.txt, content: x}, expect: allow}
  - {tool: write_file, arguments: {path: migrations/1.sql, content: x}, expect: deny}
  - {tool: write_file, arguments: {path: ../notes/n.txt, content: x}, expect: deny}
  - {tool: delete_file, arguments: {path: a.txt}, expect: confirm}
  - {tool: git_status, arguments: {repo_path: .}, expect: allow}
  - {tool: git_reset, arguments: {repo_path: .}, expect: deny}
  - {tool: git_push, arguments: {repo_path: ., remote: origin, branch: main}, expect: deny}
  - {tool: git_push, arguments: {repo_path: ., remote: origin, branch: agent/tax}, expect: allow}
  - {tool: run_command, arguments: {command: [echo, hello]}, expect: allow}
  - {tool: run_command, arguments: {command: [echo, bye]}, expect: deny}
  - {tool: run_command, arguments: {command: [head, -n, "1", -c, "2", --lines=3, a.txt]}, expect: allow}
  - {tool: run_command, arguments: {command: [head, -n, many, a.txt]}, expect: deny}
  - {tool: run_command, arguments: {command: [head, -c, "3", a.txt]}, expect: deny}
  - {tool: run_command, arguments: {command: [head, .env]}, expect: deny}
  - {tool: query, arguments: {sql: select answer()}, expect: allow}
  - {tool: query, arguments: {sql: table sessions}, expect: deny}
  - {tool: query, arguments: {sql: delete from notes}, expect: deny}
  - {tool: execute, arguments: {sql: delete from notes where id = 1}, expect: allow}
  - {tool: execute, arguments: {sql: delete from orders where id = 1}, expect: deny}
