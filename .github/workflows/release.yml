name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    env:
      RUSTUP_TOOLCHAIN: "1.95"
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - name: Build and pack
        # A binary needs a C library as new as the one that it was built with. This image has glibc 2.35.
        run: |
          docker run --rm --volume "$PWD:/source" --workdir /source \
            --volume "$(rustc --print sysroot):/rust:ro" --env PATH=/rust/bin:/usr/sbin:/usr/bin:/sbin:/bin \
            buildpack-deps:jammy sh -ec \
            'apt-get update -q; apt-get install -qy python3-venv; scripts/dist --compatibility manylinux_2_35'
      - name: Install the .deb on stock Ubuntu, and use it
        run: |
          sudo apt-get install -qy ./target/dist/*.deb
          tests/probes/installed.sh deb /usr/bin/tideyard
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.runner }}
          path: target/dist/tideyard*
          if-no-files-found: error

  draft:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          merge-multiple: true
      - name: Draft the release
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
        run: |
          sha256sum -- tideyard* > SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag -- tideyard* SHA256SUMS
