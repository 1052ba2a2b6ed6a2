name: Release

on:
  release:
    types: [published]

permissions: {}

jobs:
  native:
    name: Wheels for ${{ matrix.arch }}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    permissions:
      contents: read
    strategy:
      matrix:
        include:
          - { arch: x86_64, runner: ubuntu-24.04 }
          - { arch: aarch64, runner: ubuntu-24.04-arm }
    env:
      ARCH: ${{ matrix.arch }}
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - run: docker build --target tools --tag tools .
      # cibuildwheel's containers have the checkout at /project too, so the paths in these hold.
      - run: |
          docker run --rm --volume "$PWD:/project" tools \
            make "toolchain-$ARCH" "lgpl-sources-$ARCH" wheel-compat
      - run: sudo chown -R "$USER" .
      - run: pipx run cibuildwheel==4.4.0 --config-file packaging/wheels/cibuildwheel.toml
      - run: mv dist/towline-lgpl-sources-*.tar wheelhouse/
      - uses: actions/upload-artifact@b7c566a772e6b6bfb58ed0dc250532a479d7789f # v6.0.0
        with:
          name: ${{ matrix.arch }}
          path: wheelhouse/

  others:
    name: The sdist, the nixl wheel and the wheel for riscv64
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@de0fac2e4500dabe0009e67214ff5f5447ce83dd # v6.0.2
        with:
          persist-credentials: false
      - run: docker build --target tools --tag tools .
      - run: |
          docker run --rm --volume "$PWD:/project" tools sh -c '
            xargs apt-get install -y <packaging/cross-packages.txt &&
            make sdist wheel-compat wheel-riscv64'
      - uses: actions/upload-artifact@b7c566a772e6b6bfb58ed0dc250532a479d7789f # v6.0.0
        with:
          name: others
          path: dist/

  attach:
    name: Attach everything to the release
    needs: [native, others]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@37930b1c2abaa49bbe596cd826c3c89aef350131 # v7.0.0
        with:
          path: dist
          merge-multiple: true
      - run: gh release upload "$GITHUB_REF_NAME" dist/* --repo "$GITHUB_REPOSITORY"
        env:
          GH_TOKEN: ${{ github.token }}

  publish:
    name: Publish to PyPI
    needs: [native, others]
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@37930b1c2abaa49bbe596cd826c3c89aef350131 # v7.0.0
        with:
          path: dist
          merge-multiple: true
      # The name nixl on PyPI is NVIDIA's, and libnl's sources are no Python package.
      - run: rm dist/nixl-* dist/towline-lgpl-sources-*
      - uses: pypa/gh-action-pypi-publish@ed0c53931b1dc9bd32cbe73a98c7f6766f8a527e # v1.13.0
