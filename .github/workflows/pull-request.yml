name: Pull request

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    name: ${{ matrix.name }}
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        include:
          - name: Lint and tests
            command: .ci/run
          - name: Wheels, sdist and conda
            command: make test-wheels test-source conda
          - name: aarch64 and riscv64
            command: xargs apt-get install -y <packaging/cross-packages.txt && make test-cross
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - run: docker build --target tools --tag tools .
      # The tests make network and mount namespaces, as root, in a checkout that must be root's.
      - run: sudo chown -R root .
      - run: docker run --rm --privileged --volume "$PWD:/project" tools sh -c "$COMMAND"
        env:
          COMMAND: apt-get install -y iproute2 && ${{ matrix.command }}

  container:
    name: Container
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - run: docker build --tag towline .
      - run: docker run --rm --network none --env TOWLINE_INTERFACES=lo towline
