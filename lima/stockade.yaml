# A Linux machine on a Mac, in which Stockade serves the Mac's clients. See docs/windows-macos.md.
minimumLimaVersion: 2.0.0

base:
- template:_images/debian-13

containerd:
  system: false
  user: false

# `stockade adopt` edits the clients' settings in your home. What the model reaches there is up to the policy.
mounts:
- location: "~"
  writable: true

param:
  # Its full path on the Mac, since desktop clients have a short PATH.
  limactl: /opt/homebrew/bin/limactl

provision:
- mode: system
  script: |
    #!/bin/sh
    set -eu
    command -v pipx >/dev/null && exit
    export DEBIAN_FRONTEND=noninteractive
    apt-get update
    apt-get install -y bubblewrap git libseccomp2 openssh-client pipx

# `stockade adopt` reads these. Only one home is mounted under /Users.
- mode: data
  path: /etc/profile.d/stockade.sh
  content: |
    export STOCKADE_LIMA_INSTANCE="{{.Name}}"
    export STOCKADE_LIMACTL="{{.Param.limactl}}"
    export STOCKADE_HOST_HOME="$(echo /Users/*)"
    export PATH="$HOME/.local/bin:$PATH"
