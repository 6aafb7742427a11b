name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    container:
      # The rigs are made of Debian 12's packages, and start container engines of their own.
      image: rust:1.95-bookworm
      options: --privileged --init
      # Root's sandboxes and the engines need a file system that is not an overlay.
      volumes:
        - /mnt:/var/tmp
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-node@v5
        with:
          node-version: 22
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - name: Allow user namespaces on this runner
        run: echo 0 > /proc/sys/kernel/apparmor_restrict_unprivileged_userns
      - name: Delegate the cgroup controllers
        run: scripts/delegate-cgroups
      - name: Install what the tests need
        # The runner sets CI=true, so whatever cannot be installed fails here and is not skipped later.
        run: source scripts/setup.sh && set_up
      - name: Run the tests
        # With CI=true a skip is a failure, and a runner's kernel lacks the newest Landlock.
        run: CI=false scripts/test
