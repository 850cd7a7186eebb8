name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:
  schedule:
    - cron: "17 5 * * 1" # A vulnerability can be published between commits.

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # The upgrade test builds the released commits.
          persist-credentials: false
      - uses: actions/setup-go@v5
        with:
          go-version: 1.26.x
          check-latest: true
          cache: false # Root's caches are the ones in use.
      - uses: mamba-org/setup-micromamba@v2
      # Ubuntu denies ordinary users a user namespace, and the tests need both ways of confining a pod.
      - run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: sudo env "PATH=$PATH" .ci/run

  vulnerabilities:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-go@v5
        with:
          go-version: 1.26.x
          check-latest: true
      - run: make vulncheck

  vm:
    runs-on: ubuntu-24.04
    timeout-minutes: 75
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-go@v5
        with:
          go-version: 1.26.x
          check-latest: true
          cache: false
      - uses: mamba-org/setup-micromamba@v2
      - run: |
          sudo apt-get update
          sudo apt-get install --yes --no-install-recommends busybox-static debian-archive-keyring debootstrap qemu-system-x86 socat swtpm
      - run: sudo env "PATH=$PATH" make test-vm
