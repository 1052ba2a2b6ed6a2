# The benchmarks; docs/performance.md says what each measures.

.PHONY: bench bench-targets bench-cluster bench-interfaces bench-ep bench-cxx bench-weights \
	bench-long-links compare compare-ucx compare-mooncake compare-storage

bench: all ## Move scattered KV blocks between two processes, and print the table
	build/release/towline bench $(ARGS)

bench-targets: package
	OPENBLAS_NUM_THREADS=1 $(VENV)/bin/python bench/targets.py

bench-long-links: package
	tools/on-loopback $(VENV)/bin/python bench/long_links.py $(ARGS)

bench-cluster: package
	PYTHONPATH=tests/python:bench tools/on-loopback $(VENV)/bin/python bench/cluster.py $(ARGS)

bench-weights: package ## Measure syncing and loading models beside gloo and safetensors; ARGS=--help lists the rows
	$(VENV)/bin/pip install --quiet torch 'safetensors>=0.8'
	OPENBLAS_NUM_THREADS=1 tools/on-loopback $(VENV)/bin/python bench/weights.py --dir build $(ARGS)

bench-interfaces: package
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

bench-cxx: configure-release build/rivals/.ready
	$(VENV)/bin/cmake --build --preset release --target bench_nixl_cxx
	tools/on-loopback build/release/bench/bench_nixl_cxx
	LD_LIBRARY_PATH=$$(echo build/rivals/lib/*/site-packages/.nixl_cu12.mesonpy.libs) \
		tools/on-loopback build/release/bench/bench_nixl_cxx

compare: package build/rivals/.ready ## Measure beside NIXL and Mooncake, bulk and serving; ARGS=--help lists the settings
	$(VENV)/bin/pip install --quiet matplotlib
	$(VENV)/bin/python bench/compare/compare.py --rivals build/rivals/bin/python \
		--chart docs/compare.svg $(ARGS)

compare-ucx: package build/rivals/.ready
	$(VENV)/bin/pip install --quiet matplotlib
	$(VENV)/bin/python bench/compare/ucx.py --rivals build/rivals/bin/python $(ARGS)

compare-mooncake: package build/rivals/.ready
	$(VENV)/bin/pip install --quiet matplotlib
	$(VENV)/bin/python bench/compare/transfer_engine.py --rivals build/rivals/bin/python $(ARGS)

compare-storage: package build/rivals/.ready
	tools/fetch-minio build/minio
	PYTHONPATH=tests/python tools/on-loopback $(VENV)/bin/python bench/compare/storage.py \
		--rivals build/rivals/bin/python $(ARGS)
