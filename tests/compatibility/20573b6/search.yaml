version: 1
extends: policy.yaml
tools: {mode: search}
