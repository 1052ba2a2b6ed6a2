# The targets that build and check what Towline ships; docs/packaging.md describes them.

WHEELS := build/wheels
MICROMAMBA_CREATE := micromamba create --yes --quiet --override-channels --channel conda-forge --prefix
AWS_SOURCES := build/dependencies/awscrt
WHEEL_NVCC := $(WHEELS)/cuda/bin/nvcc
CROSS_ARCHITECTURES := aarch64 riscv64
OLDEST_SYSROOT := $(WHEELS)/x86_64/compiler/x86_64-conda-linux-gnu/sysroot

.PHONY: wheels sdist wheel-compat wheel-free-threaded conda test-install test-wheel test-wheels \
	test-wheel-on-verbs test-source test-cross lint-packaging
.PRECIOUS: $(WHEELS)/%/.ready $(WHEELS)/python-%/bin/python

$(VENV)/.packaging: packaging/requirements.txt $(VENV)/.ready
	$(VENV)/bin/pip install --quiet --requirement $<
	@touch $@

# The other builds keep AWS's sources in the same folder.
$(AWS_SOURCES)/PKG-INFO: tools/fetch-aws-sources | $(VENV)/.ready
	$< $(@D) $(VENV)/bin/python
	@touch $@

$(WHEELS)/sources/.ready: packaging/wheels/fetch-sources $(AWS_SOURCES)/PKG-INFO
	$< $(@D)
	cp -R $(AWS_SOURCES) $(@D)
	@touch $@

$(WHEELS)/%/.ready: $(addprefix packaging/wheels/,fetch-toolchain build-libraries merge-libraries \
		build-rdma isolate-rdma NOTICE) cmake/aws/CMakeLists.txt \
		$(WHEELS)/sources/.ready | $(VENV)/.packaging
	rm -rf $(@D)
	packaging/wheels/fetch-toolchain $* $(@D)
	packaging/wheels/build-libraries $* $(WHEELS)/sources $(@D)
	packaging/wheels/merge-libraries $* $(@D)
	packaging/wheels/build-rdma $* $(WHEELS)/sources $(@D)
	packaging/wheels/isolate-rdma $* $(@D)
	@touch $@

# What 12.9 builds loads on drivers of CUDA 12 and 13.
$(WHEEL_NVCC):
	$(MICROMAMBA_CREATE) $(CURDIR)/$(WHEELS)/cuda cuda-version=12.9 cuda-nvcc-impl

$(WHEELS)/python-%/bin/python:
	$(MICROMAMBA_CREATE) $(CURDIR)/$(WHEELS)/python-$* pip python=$(*:t=) \
		$(if $(filter %t,$*),python-freethreading)
	$@ -m pip install --quiet --root-user-action ignore 'scikit-build-core>=0.11'

toolchain-%: $(WHEELS)/%/.ready $(WHEEL_NVCC) ;

# $(call build_wheel,ARCH,PYTHON,ABI)
define build_wheel
	rm -f dist/towline-*-$(3)-manylinux*_$(1).whl
	packaging/wheels/build-wheel $(1) $(WHEELS)/$(1) $(2) $(WHEEL_NVCC) dist
	$(VENV)/bin/python packaging/wheels/audit.py dist/towline-*-$(3)-manylinux*_$(1).whl
endef

wheels: sdist wheel-compat wheel-x86_64 wheel-free-threaded $(CROSS_ARCHITECTURES:%=wheel-%) \
	lgpl-sources-x86_64 lgpl-sources-aarch64
wheels: ## Build the sdist and every wheel, in dist/

sdist: $(VENV)/.packaging
	$(VENV)/bin/python -m build --quiet --no-isolation --sdist --outdir dist .

wheel-compat: $(VENV)/.packaging
	rm -f dist/nixl-*.whl
	$(VENV)/bin/python -m build --quiet --no-isolation --wheel --outdir dist compat

wheel-free-threaded: $(VENV)/.packaging toolchain-x86_64 $(WHEELS)/python-3.14t/bin/python
	$(call build_wheel,x86_64,$(WHEELS)/python-3.14t/bin/python,cp314t)

wheel-x86_64: ## Build the wheel for x86-64; docs/packaging.md has the other packages
wheel-%: $(VENV)/.packaging toolchain-% $(WHEELS)/python-3.11/bin/python
	$(call build_wheel,$*,$(WHEELS)/python-3.11/bin/python,abi3)

# What a release must publish beside a wheel that carries libnl.
lgpl-sources-%: $(WHEELS)/%/.ready
	mkdir -p dist
	tar --create --file dist/towline-lgpl-sources-$*.tar LICENSE packaging/wheels \
		--directory $(WHEELS)/sources lgpl

build/conda/tools/bin/rattler-build:
	$(MICROMAMBA_CREATE) $(CURDIR)/build/conda/tools rattler-build

# The conda packages, in build/conda/channel, each tested in a new environment.
conda: build/conda/tools/bin/rattler-build $(AWS_SOURCES)/PKG-INFO
	rm -rf build/conda/channel
	tools/unpack-debian-packages build/conda/headers libfabric-dev uthash-dev
	PATH=$(CURDIR)/$(<D):$$PATH rattler-build build --recipe packaging/conda \
		--channel conda-forge --output-dir build/conda/channel

# Install the library, move it, and build C and C++ programs against it.
test-install: all
	tests/packaging/check-install build/release

# Build the x86_64 wheel, install it, and try it on glibc 2.28.
test-wheel: wheel-x86_64 wheel-compat build/rdma/lib/libucp.so.0
	tests/packaging/check-wheels dist $(OLDEST_SYSROOT) 3.11 \
		tests/python/test_cli.py tests/python/test_headers.py tests/python/test_nixl_cxx.py \
		tests/python/test_threads.py

# Install the x86_64 wheel, and try the UCX that it carries on Soft-RoCE.
test-wheel-on-verbs: wheel-x86_64 build/rdma/lib/libucp.so.0
	tests/packaging/check-wheel-on-verbs dist $(WHEELS)/on-verbs

# The Python suites on the x86_64 wheels, with each Python.
test-wheels: wheel-x86_64 wheel-free-threaded wheel-compat
	tools/fetch-minio build/minio
	tests/packaging/check-wheels dist $(OLDEST_SYSROOT) "3.11 3.12 3.13 3.14 3.14t" tests/python $(ARGS)

# Install from the sdist, and from a git URL.
test-source: sdist $(WHEELS)/python-3.11/bin/python $(WHEELS)/python-3.12/bin/python
	tests/packaging/check-source dist/towline-*.tar.gz $(filter %/python,$^)

test-cross: package wheel-compat $(CROSS_ARCHITECTURES:%=wheel-%) ## Test the C suites and the wheels for aarch64 and riscv64, under qemu
	tests/packaging/check-cross aarch64 $(WHEELS) dist 4096 65536
	tests/packaging/check-cross riscv64 $(WHEELS) dist

build/linters/bin/actionlint:
	$(MICROMAMBA_CREATE) $(CURDIR)/build/linters actionlint shellcheck

# Check the workflows, and the scripts that package.
lint-packaging: build/linters/bin/actionlint
	PATH=$(CURDIR)/$(<D):$$PATH actionlint
	$(<D)/shellcheck $$(grep -rl '^#!/bin/sh' packaging tests/packaging)
