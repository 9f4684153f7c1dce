name: weekly

on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  long-tests:
    name: make ${{ matrix.target }}
    runs-on: ubuntu-latest
    # Debian 12 has the etcd 3.4 that make compat runs.
    container: golang:1.26-bookworm
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        target: [etcd-suite, compat, soak]
    steps:
      - uses: actions/checkout@v4
      - run: apt-get update && git config --global --add safe.directory "$PWD"
      - run: make ${{ matrix.target }}
      - if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.target }}
          path: out
