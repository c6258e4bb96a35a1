version: 1
audit: {path: audit.jsonl}
files:
  write: [project]
filesystem: {}
git: {}
command:
  programs:
    sh: {options: {-c: text}, write: staged}
    dash: {options: {-c: text}, write: true}
