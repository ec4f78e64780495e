name: CI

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
    name: ${{ matrix.versions }} versions
    runs-on: ubuntu-latest
    # `.ci/run` installs its system packages with apt-get, as root.
    container:
      image: python:3.11-bookworm
      # The tests end child processes, which need a parent that reaps them.
      options: --init --shm-size 2g
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        versions: [oldest, newest, colab]
    steps:
      - uses: actions/checkout@v4
      - run: .ci/run ${{ matrix.versions }}
