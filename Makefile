# Every target does its own set-up, in .venv and build/, with nothing but a compiler and Python.
# CMakePresets.json defines the builds, and tests/schedule.cmake which tests run when.

PYTHON ?= python3
VENV := $(CURDIR)/.venv
OWN_PYTHON := $(or $(shell command -v $(PYTHON)),$(PYTHON))
export PATH := $(VENV)/bin:$(PATH)

DEPENDENCIES := TOWLINE_DEPENDENCY_DIR=$(CURDIR)/build/dependencies
CMAKE_FLAGS ?=
PRESETS := release dev asan tsan coverage fuzz
PRESET := dev
# More than the cores, because tests spend much of their time waiting.
JOBS := $(shell expr $$(nproc) + 2)
C_FILES = $(shell find include src cli python compat tests examples bench -regex '.*\.\([ch]\|cpp\|cuh?\)')

.PHONY: help all package test test-all test-rdma interop soak fuzz coverage lint format clean \
	gpu-check gpu-check-prepare gpu-check-rehearse $(PRESETS:%=configure-%) $(PRESETS:%=build-%)
.NOTPARALLEL:

help:
	@sed -n 's/^\([a-z0-9_-]*\):.*## \(.*\)/\1\t\2/p' $(MAKEFILE_LIST) | expand -t 14

$(VENV)/.ready: requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --requirement $<
	@touch $@

$(PRESETS:%=configure-%): configure-%: $(VENV)/.ready
	$(VENV)/bin/cmake --preset $* --log-level=WARNING $(CMAKE_FLAGS)

$(PRESETS:%=build-%): build-%: configure-%
	$(VENV)/bin/cmake --build --preset $*

all: build-release ## Build libtowline and the towline program, in build/release

# Installs the towline and nixl packages into .venv, built as for users.
package: $(VENV)/.ready
	CMAKE_ARGS='$(CMAKE_FLAGS)' $(VENV)/bin/pip install --quiet --no-build-isolation --no-deps \
		--config-settings build-dir=build/python --config-settings cmake.define.$(DEPENDENCIES) . ./compat

build/rdma/lib/libucp.so.0:
	tools/fetch-rdma build/rdma

# $(call ctest,PRESET,LABELS); with no labels, the tests that have none.
ctest = $(VENV)/bin/ctest --test-dir build/$(1) --parallel $(JOBS) --output-on-failure \
	--no-tests=error $(if $(2),-C extra --label-regex '$(2)',--label-exclude .)

test: build/rdma/lib/libucp.so.0 build-$(PRESET) ## Run the C and Python tests; PRESET, LABEL and ARGS pick others
	$(call ctest,$(PRESET),$(LABEL)) $(ARGS)

# The suites on servers mostly wait, so the sanitizers run meanwhile.
test-all: test build-asan build-tsan ## Also run them on more set-ups, on servers, which it downloads, and under sanitizers
	$(call ctest,dev,repeat|clients)
	$(call ctest,dev,objects|cluster) --parallel 2 >build/servers.log 2>&1 & servers=$$!; status=0; \
		$(call ctest,asan) || status=1; \
		$(call ctest,tsan) || status=1; \
		wait $$servers || status=1; cat build/servers.log; exit $$status

test-rdma: build/rdma/lib/libucp.so.0 build-dev test-wheel-on-verbs ## Test RDMA on real verbs, in a Soft-RoCE virtual machine
	tests/c/rdma/on-verbs build/dev build/rdma

gpu-check: ## Test on NVIDIA GPUs, offline after gpu-check-prepare; STEPS=list lists its steps
	@$(OWN_PYTHON) tests/gpu/check

gpu-check-prepare:
	tests/gpu/check/prepare $(OWN_PYTHON) build/gpu-check-kit

gpu-check-rehearse: gpu-check-prepare $(VENV)/.ready
	tests/gpu/check/rehearse $(PYTHON)

interop: ## Test real clients of NIXL, unmodified; ARGS picks some. Downloads several GB
	$(PYTHON) tests/interop/run $(ARGS)

soak: package ## Run eight agents under faults for SOAK_SECONDS (600); needs nftables
	PYTHONPATH=tests/python:tests/soak tools/on-loopback $(VENV)/bin/python tests/soak/soak.py

fuzz: build-fuzz package ## Fuzz each parser, or those in ARGS, for FUZZ_SECONDS (600); needs Clang
	$(VENV)/bin/pip install --quiet atheris
	tools/on-loopback tests/fuzz/run build/fuzz $(or $(FUZZ_SECONDS),600) $(ARGS)

coverage: build/rdma/lib/libucp.so.0 build-coverage
	$(VENV)/bin/pip install --quiet gcovr
	$(call ctest,coverage)
	$(VENV)/bin/gcovr --filter src/ --exclude 'src/(platform|memory|storage|security|discovery|metrics|ep)/' \
		--fail-under-line 90 --gcov-ignore-parse-errors all --txt - build/coverage

# -O0 keeps libc's inline functions and macros out of clang-tidy's analysis. The C++ front is checked
# as it is compiled, in one file.
lint: configure-dev ## Check formatting, ruff, mypy, the layers and clang-tidy
	@$(VENV)/bin/clang-format --dry-run --Werror $(C_FILES)
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/ruff check .
	$(VENV)/bin/mypy
	$(VENV)/bin/cmake --build --preset dev --target towline_objects towline_plugins
	tools/check-layers src build/dev
	@{ find build/dev/compat -name 'unity_*.cxx'; ls -S $(filter %.c,$(C_FILES)); } | \
		xargs -n 1 -P $$(nproc) clang-tidy --quiet --extra-arg=-O0 -p build/dev

format: $(VENV)/.ready ## Format the C, the C++ and the Python
	@$(VENV)/bin/clang-format -i $(C_FILES)
	$(VENV)/bin/ruff format .

clean: ## Remove everything that make has made
	rm -rf build $(VENV)

include bench/targets.mk packaging/targets.mk
