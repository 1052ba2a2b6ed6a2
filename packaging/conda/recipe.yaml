# `make conda` builds and tests these with rattler-build.
context:
  version: 0.1.0

recipe:
  name: towline
  version: ${{ version }}

source:
  - path: ../..
  # Of uthash and libfabric only headers are used; `make conda` puts Debian's here.
  - path: ../../build/conda/headers/usr/include
    use_gitignore: false
    target_directory: headers
  # conda-forge's builds of AWS's libraries lack the endpoint rules and two headers that the objects
  # plugin needs, so they are linked statically. `make conda` puts their sources here.
  - path: ../../build/dependencies/awscrt
    use_gitignore: false
    target_directory: awscrt

outputs:
  - package:
      name: libtowline
    build:
      script:
        - cmake -B build -G Ninja $CMAKE_ARGS -DTOWLINE_FETCH_DEPENDENCIES=OFF
          -Duthash_INCLUDE_DIR="$SRC_DIR/headers" -Dlibfabric_INCLUDE_DIR="$SRC_DIR/headers"
          -DTOWLINE_AWS_SOURCES="$SRC_DIR/awscrt" -DTOWLINE_NVCC="$BUILD_PREFIX/bin/nvcc"
        - cmake --build build
        - cmake --install build --component library
    requirements:
      build:
        - ${{ compiler('c') }}
        - ${{ compiler('cxx') }} # for nvcc and libnixl.so
        - ${{ stdlib('c') }}
        - cmake
        - cuda-nvcc-impl
        - cuda-version 12.9.*
        - ninja
      host: [expat, jansson, libcurl, libevent, liburing, openssl, ucx, xxhash]
      # These are opened at run time if they are there, or are only headers.
      ignore_run_exports:
        from_package: [cuda-nvcc-impl, ucx, xxhash]
      run_exports:
        - ${{ pin_subpackage('libtowline', upper_bound='x.x') }}
    tests:
      - package_contents:
          files:
            - include/towline/towline.h
            - lib/libtowline.a
            - lib/towline/towline-etcd.so
            - lib/towline/towline-http.so
            - lib/towline/towline-libfabric.so
            - lib/towline/towline-objects.so
            - lib/towline/towline-safetensors.so
            - lib/towline/towline-tls.so
            - lib/towline/towline-ucx.so
            - lib/towline/towline-uring.so
      - script:
          - export TOWLINE_INTERFACES=lo TOWLINE_SECRET=correct-horse-battery-staple
          - towline doctor
          - cmake -S tests/consumer -B consumer -G Ninja
          - cmake --build consumer
          - consumer/hello
          - consumer/copy | grep "without the device headers"
        requirements:
          run: ["${{ compiler('c') }}", "${{ compiler('cxx') }}", "${{ stdlib('c') }}", cmake, ninja]
        files:
          source: [examples/hello.c, tests/consumer/]

  - package:
      name: towline-device
    build:
      script:
        - cmake -B build -G Ninja $CMAKE_ARGS -DTOWLINE_FETCH_DEPENDENCIES=OFF -DTOWLINE_CLI=OFF
          -Duthash_INCLUDE_DIR="$SRC_DIR/headers" -DTOWLINE_NVCC=none -DTOWLINE_NIXL_CXX=OFF --log-level=ERROR
        - cmake --install build --component device
    requirements:
      build: ["${{ compiler('c') }}", "${{ stdlib('c') }}", cmake, ninja]
      host: [xxhash]
      ignore_run_exports:
        by_name: [libgcc, xxhash]
      run_constraints:
        - libtowline ==${{ version }}
    tests:
      - script:
          - cmake -S examples/device -B example -G Ninja -DCMAKE_CUDA_ARCHITECTURES=80
          - cmake --build example
        requirements:
          run: ["${{ compiler('cxx') }}", "${{ stdlib('c') }}", cmake, cuda-nvcc, cuda-version 12.9.*, ninja]
        files:
          source: [examples/device/]

  - package:
      name: towline
    build:
      python:
        version_independent: true
      script:
        - export CMAKE_ARGS="$CMAKE_ARGS -DTOWLINE_FETCH_DEPENDENCIES=OFF -DTOWLINE_CLI=OFF
          -Duthash_INCLUDE_DIR=$SRC_DIR/headers -Dlibfabric_INCLUDE_DIR=$SRC_DIR/headers
          -DTOWLINE_AWS_SOURCES=$SRC_DIR/awscrt -DTOWLINE_NVCC=$BUILD_PREFIX/bin/nvcc"
        - $PYTHON -m pip install --no-deps --no-build-isolation .
    requirements:
      build:
        - ${{ compiler('c') }}
        - ${{ compiler('cxx') }}
        - ${{ stdlib('c') }}
        - cmake
        - cuda-nvcc-impl
        - cuda-version 12.9.*
        - ninja
      host: [expat, jansson, libcurl, libevent, liburing, openssl, ucx, xxhash,
             pip, python 3.11.*, python-abi3, scikit-build-core]
      run:
        - python >=3.11
        - ${{ pin_subpackage('libtowline', exact=True) }} # for the towline program
      ignore_run_exports:
        from_package: [cuda-nvcc-impl, ucx, xxhash]
    tests:
      - script:
          - pip install --no-deps --no-build-isolation ./compat
          - pytest tests/python/test_{agent,headers,nixl_transfers,threads}.py
        requirements:
          run: [hatchling, hypothesis, numpy, pip, pytest, pytest-timeout, python 3.14.*]
        files:
          source: [compat/, examples/, include/, pyproject.toml, tests/python/]

about:
  summary: Moves KV caches and other scattered blocks between processes, GPUs, hosts and storage
  license: Apache-2.0
  license_file:
    - LICENSE
    - awscrt/crt/aws-c-common/NOTICE
    - awscrt/crt/aws-c-common/THIRD-PARTY-LICENSES.txt
