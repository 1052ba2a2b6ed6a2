# Every target does its own set-up, in .venv and build/, with nothing but a compiler and Python.

PYTHON ?= python3
VENV := $(CURDIR)/.venv
OWN_PYTHON := $(shell command -v $(PYTHON))
export PATH := $(VENV)/bin:$(PATH)

DEPENDENCIES := TOWLINE_DEPENDENCY_DIR=$(CURDIR)/build/dependencies
CMAKE_FLAGS ?=
# For builds that run on no GPU: the stand-ins pose as this one.
CHECKED := -DCMAKE_BUILD_TYPE=Debug -DTOWLINE_CUDA_ARCHITECTURES=90
ASAN := $(CHECKED) -DCMAKE_C_FLAGS=-O1 '-DTOWLINE_SANITIZE=address;undefined'
C_FILES = $(shell find include src cli python compat tests examples -regex '.*\.\([ch]\|cuh?\)')

.PHONY: help all package bench bench-targets bench-cluster bench-ep bench-interfaces \
	compare compare-ucx compare-storage \
	test test-c test-asan test-tsan test-python test-gpu-python gpu-check \
	test-side-by-side test-objects test-cluster test-rdma test-injection test-long coverage soak fuzz \
	test-device-headers test-kernels test-torch interop lint format clean
.NOTPARALLEL:

help: ## Show this list
	@sed -n 's/^\([a-z-]*\):.*## \(.*\)/\1\t\2/p' $(MAKEFILE_LIST) | expand -t 21

$(VENV)/.ready: requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --requirement $<
	@touch $@

# Tests that mostly repeat another set-up's code. EVERY_SETUP=1 runs them too.
REPEATS := conformance.*(gpu_vmm.cuda|gpu_ipc.hip)
ASAN_REPEATS := conformance.*(\.tcp$$|gpu_vmm)|(peers|notifications).tls|ep.gpu.tcp|gpu_transfers.*hip|warp64|faults.paths.gpu
TSAN_REPEATS := $(ASAN_REPEATS)|\.tls|gpu_tcp|stores.file.*(direct|atomic)|conformance.(data|resharding|leases|fairness).*gpu

# Each of these is $(call NAME,FOLDER,FLAGS), and the last takes the repeats too.
define configure
	$(VENV)/bin/cmake -S . -B build/$(1) -G Ninja --log-level=WARNING -D$(DEPENDENCIES) $(2) \
		$(CMAKE_FLAGS)
endef

define build
	$(call configure,$(1),$(2))
	$(VENV)/bin/cmake --build build/$(1)
endef

define build_and_test
	tools/fetch-rdma build/rdma
	$(call build,$(1),-DTOWLINE_TESTS=ON $(2))
	$(VENV)/bin/ctest --test-dir build/$(1) --parallel 3 --output-on-failure --no-tests=error \
		$(and $(3),$(if $(EVERY_SETUP),,--exclude-regex '$(3)'))
endef

all: $(VENV)/.ready ## Build libtowline and the towline program, in build/release
	$(call build,release)

package: $(VENV)/.ready ## Install the towline and nixl packages into .venv
	CMAKE_ARGS='$(CMAKE_FLAGS)' $(VENV)/bin/pip install --quiet --no-build-isolation --no-deps \
		--config-settings build-dir=build/python --config-settings cmake.define.$(DEPENDENCIES) . ./compat

bench: all ## Move scattered KV blocks between two processes, and print the table
	build/release/towline bench $(ARGS)

bench-targets: package ## Measure every speed and size target
	OPENBLAS_NUM_THREADS=1 $(VENV)/bin/python bench/targets.py

bench-cluster: package ## Measure several links, encryption and many peers, in namespaces
	PYTHONPATH=tests/python:bench tools/on-loopback $(VENV)/bin/python bench/cluster.py $(ARGS)

bench-interfaces: package ## Time each feature through towline, asyncio and nixl, idle and busy
	OPENBLAS_NUM_THREADS=1 tools/on-loopback $(VENV)/bin/python bench/compare/interfaces.py $(ARGS)

build/ep-rivals/bin/mpiexec:
	micromamba create --yes --quiet --override-channels --channel conda-forge \
		--prefix $(CURDIR)/build/ep-rivals python=3.12 pytorch-cpu mpich mpi4py numpy

bench-ep: package build/ep-rivals/bin/mpiexec ## Measure dispatch and combine beside MPI and gloo; needs micromamba
	rm -rf build/ep-site && mkdir build/ep-site
	ln -s $(VENV)/lib/*/site-packages/towline $(CURDIR)/compat/nixl* build/ep-site
	PYTHONPATH=build/ep-site GLOO_SOCKET_IFNAME=lo tools/on-loopback build/ep-rivals/bin/mpiexec \
		-launcher fork -hosts 127.0.0.1 -iface lo -n 2 build/ep-rivals/bin/python bench/ep.py
	PYTHONPATH=tests/python $(VENV)/bin/python bench/ep_alone.py
	PYTHONPATH=tests/python tools/on-loopback $(VENV)/bin/python bench/ep_busy.py

build/rivals/.ready: bench/compare/requirements-rivals.txt
	$(PYTHON) -m venv build/rivals
	build/rivals/bin/pip install --quiet --no-deps --requirement $<
	# Mooncake links these even when it uses TCP.
	-tools/unpack-debian-packages build/rivals/system libibverbs1 libnl-3-200 libnl-route-3-200
	@touch $@

compare: package build/rivals/.ready ## Measure beside NIXL and Mooncake, bulk and serving; ARGS=--help lists the settings
	$(VENV)/bin/pip install --quiet matplotlib
	$(VENV)/bin/python bench/compare/compare.py --rivals build/rivals/bin/python \
		--chart docs/compare.svg $(ARGS)

compare-ucx: package build/rivals/.ready ## Measure the ucx plugin beside NIXL, on the same UCX
	$(VENV)/bin/pip install --quiet matplotlib
	$(VENV)/bin/python bench/compare/ucx.py --rivals build/rivals/bin/python $(ARGS)

compare-storage: package build/rivals/.ready ## Measure storage beside NIXL and fio, which it needs
	tools/fetch-minio build/minio
	PYTHONPATH=tests/python tools/on-loopback $(VENV)/bin/python bench/compare/storage.py \
		--rivals build/rivals/bin/python $(ARGS)

test: test-c test-python test-gpu-python ## Run the tests
	$(MAKE) --assume-old package test-side-by-side

# The suites on servers and slow links mostly wait, so the sanitizers run meanwhile.
test-side-by-side: package
	$(MAKE) --assume-old package test-objects test-cluster >build/servers.log 2>&1 & servers=$$!; \
		$(MAKE) test-asan test-tsan; status=$$?; wait $$servers || status=1; \
		cat build/servers.log; exit $$status

test-c: $(VENV)/.ready ## The C suites
	$(call build_and_test,release,,$(REPEATS))

test-asan: $(VENV)/.ready ## The C suites under AddressSanitizer and UBSan
	$(call build_and_test,asan,$(ASAN),$(ASAN_REPEATS))

test-tsan: $(VENV)/.ready ## The C suites under ThreadSanitizer
	$(call build_and_test,tsan,$(CHECKED) -DCMAKE_C_FLAGS=-O1 -DTOWLINE_SANITIZE=thread,$(TSAN_REPEATS))

test-python: package ## The Python suites, without those that need torch or a server
	$(VENV)/bin/pytest -m 'not torch and not objects and not cluster' $(ARGS)

test-gpu-python: package ## The Python suites for GPU memory, on the stand-ins for CUDA and HIP
	$(VENV)/bin/cmake -S tests/c/standin -B build/standin -G Ninja --log-level=WARNING
	$(VENV)/bin/cmake --build build/standin
	for pose in cuda-13.0 hip-7.14; do \
		GPU_STANDIN=$$pose PYTHONPATH=tests/python:tests/gpu/python \
		LD_LIBRARY_PATH=build/standin:build/standin/$${pose%-*}:build/standin/cufile \
		$(VENV)/bin/pytest tests/gpu/python $(ARGS) || exit; \
	done

gpu-check: ## Everything that needs a real NVIDIA GPU; uses PYTHON's torch and pytest, and no .venv
	PYTHON=$(OWN_PYTHON) tests/gpu/check build/gpu-check -D$(DEPENDENCIES)

# Where no namespace can be made, the tests run outside one, skip, and say why.
test-objects: package ## S3 against MinIO, and Azure against a mock
	tools/fetch-minio build/minio
	$$(tools/on-loopback true && echo tools/on-loopback) $(VENV)/bin/pytest -m objects $(ARGS)

test-cluster: package ## Discovery against etcd, and metrics against Prometheus; downloads both
	-test -d build/cluster/usr || \
		tools/unpack-debian-packages build/cluster etcd-server etcd-client prometheus
	$$(tools/on-loopback true && echo tools/on-loopback) $(VENV)/bin/pytest -m cluster $(ARGS)

test-rdma: $(VENV)/.ready ## RDMA on real verbs, in a Soft-RoCE virtual machine; see tools/with-soft-roce
	tools/fetch-rdma build/rdma
	$(call build,release,-DTOWLINE_TESTS=ON)
	tests/c/rdma/on-verbs build/release build/rdma

test-injection: test-asan ## The slow flows of failing every call in turn
	for flow in tls experts_shm experts_tcp; do build/asan/tests/c/fail_in_turn $$flow || exit; done

test-long: $(VENV)/.ready ## On each transport: 500 kills and 100 restarts under ASan, and a million transfers
	tools/fetch-rdma build/rdma
	$(call build,release,-DTOWLINE_TESTS=ON)
	$(call build,asan,-DTOWLINE_TESTS=ON $(ASAN))
	tests/c/run-long build/release build/asan build/rdma

coverage: $(VENV)/.ready ## The lines of the core and the transports that the C suites run
	$(VENV)/bin/pip install --quiet gcovr
	$(call build_and_test,coverage,$(CHECKED) -DTOWLINE_COVERAGE=ON,$(REPEATS))
	$(VENV)/bin/gcovr --filter src/core --filter src/transport --fail-under-line 90 \
		--gcov-ignore-parse-errors all --txt - build/coverage

soak: package ## Eight agents under kills, partitions and scarcity, for SOAK_SECONDS (600); needs nftables
	PYTHONPATH=tests/python:tests/soak tools/on-loopback $(VENV)/bin/python tests/soak/soak.py

fuzz: package ## Fuzz each parser, or those in ARGS, for FUZZ_SECONDS (600); needs Clang
	$(VENV)/bin/pip install --quiet atheris
	$(call configure,fuzz,$(ASAN) -DCMAKE_C_COMPILER=clang -DTOWLINE_TESTS=ON -DTOWLINE_NVCC=none \
		-DTOWLINE_FUZZ=ON)
	$(VENV)/bin/cmake --build build/fuzz --target tests/fuzz/all
	tools/on-loopback tests/fuzz/run build/fuzz $(or $(FUZZ_SECONDS),600) $(ARGS)

test-device-headers: all ## Compile against the installed headers with each GPU compiler; downloads some
	tools/fetch-gpu-compilers build/gpu-compilers
	tests/gpu/check-headers build/release build/gpu-compilers

test-kernels: $(VENV)/.ready ## Check the kernels and driver calls with each vendor's tools; downloads some
	tools/fetch-gpu-compilers build/gpu-compilers
	tools/check-kernels build/kernels build/gpu-compilers -D$(DEPENDENCIES)

test-torch: package ## Tensors, nixl_ep, and GPT-2 prefill and decode; downloads torch and the model
	$(VENV)/bin/pip install --quiet torch transformers
	$(VENV)/bin/pytest -m torch $(ARGS)

interop: ## Real clients of NIXL, unmodified; ARGS picks some. Downloads several GB
	$(PYTHON) tests/interop/run $(ARGS)

lint: $(VENV)/.ready ## Check formatting, clang-tidy, ruff and mypy
	@$(VENV)/bin/clang-format --dry-run --Werror $(C_FILES)
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/ruff check .
	$(VENV)/bin/mypy
	$(call configure,lint,$(CHECKED) -DTOWLINE_TESTS=ON -DTOWLINE_PYTHON=ON \
		-DTOWLINE_WERROR=ON -DPython_EXECUTABLE=$(VENV)/bin/python)
	if [ -e src/layers.txt ]; then \
		$(VENV)/bin/cmake --build build/lint --target towline_objects towline_plugins && \
		tools/check-layers src build/lint; fi
	@printf '%s\n' $(filter %.c,$(C_FILES)) | xargs -n 4 -P $$(nproc) clang-tidy --quiet -p build/lint

format: $(VENV)/.ready ## Format the C and the Python
	@$(VENV)/bin/clang-format -i $(C_FILES)
	$(VENV)/bin/ruff format .

include packaging/targets.mk

clean: ## Remove everything that make has made
	rm -rf build $(VENV)
