name: test
on: [push, pull_request]
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      matrix:
        python: ["3.11", "3.14"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: scripts/setup test
      - name: Let bubblewrap make user namespaces, with AppArmor's restriction left on
        run: echo y | .venv/bin/stockade doctor --fix
      - name: Give the same right to unshare, with which a few tests make their own mounts
        run: sed 's|stockade-bwrap [^ ]*|tests-unshare /usr/bin/unshare|' /etc/apparmor.d/stockade-bwrap | sudo apparmor_parser -r
      - run: .ci/run
        env:
          TEST_POSTGRES: container # PostgreSQL 18, through testcontainers
