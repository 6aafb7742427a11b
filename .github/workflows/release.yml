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
        include:
          - { runner: ubuntu-24.04, target: x86_64-unknown-linux-gnu }
          - { runner: ubuntu-24.04-arm, target: aarch64-unknown-linux-gnu }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    env:
      NAME: tideyard-${{ matrix.target }}
      RUSTUP_TOOLCHAIN: "1.95"
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      - name: Build
        # A binary needs a C library as new as the one that it was built with. This image has glibc 2.35.
        run: |
          docker run --rm --user "$(id -u):$(id -g)" --volume "$PWD:/source" --workdir /source \
            --volume "$(rustc --print sysroot):/rust:ro" --env PATH=/rust/bin:/usr/bin:/bin \
            --env CARGO_HOME=/tmp/cargo buildpack-deps:jammy cargo build --release --locked
      - name: Run a command in a sandbox
        run: |
          target/release/tideyard doctor --print-apparmor | sudo tee /etc/apparmor.d/tideyard
          sudo apparmor_parser --replace /etc/apparmor.d/tideyard
          test "$(target/release/tideyard run --workspace docs -- echo ran)" = ran
      - name: Pack
        run: |
          mkdir "$NAME"
          cp -r target/release/tideyard LICENSE README.md SECURITY.md docs "$NAME"
          tar -czf "$NAME.tar.gz" "$NAME"
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ env.NAME }}
          path: ${{ env.NAME }}.tar.gz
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
          sha256sum -- *.tar.gz > SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag -- *.tar.gz SHA256SUMS
