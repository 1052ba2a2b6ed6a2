# Which tests `make test` leaves to other runs, and which tests start first.

# Sets a property of the tests in this folder whose names match PATTERN and not EXCEPT.
function(set_on_tests property value pattern)
  cmake_parse_arguments(PARSE_ARGV 3 arg "" EXCEPT "")
  get_property(tests DIRECTORY PROPERTY TESTS)
  list(FILTER tests INCLUDE REGEX "${pattern}")
  if(arg_EXCEPT)
    list(FILTER tests EXCLUDE REGEX "${arg_EXCEPT}")
  endif()
  set_property(TEST ${tests} PROPERTY ${property} ${value})
endfunction()

# `repeat`, for `make test-all`: a suite that `make test` runs too, on a further set-up.
function(label_repeats)
  # The suite on completion stays on each, so that no back end goes untried.
  set_on_tests(LABELS repeat "^conformance\\." EXCEPT "\\.(completion|shm|tcp_streams|gpu_ipc)")
  set_on_tests(LABELS repeat "^(gpu_transfers|ep\\.gpu|python\\.gpu)\\..*hip")
  set_on_tests(LABELS repeat "^(faults\\.(links\\.tls|paths\\.gpu)|device\\..*warp64)$")
endfunction()

# `exhaustive`, only on request: a set-up in which the build has nothing new to find.
function(label_exhaustive)
  # Each way of sharing GPU memory also runs on the other vendor's stand-in.
  set(patterns "^conformance\\..*(gpu_vmm\\.cuda|gpu_ipc\\.hip)"
      # Where the memory is matters little to these, which run on gpu_ipc and gpu_tcp.
      "^conformance\\.(notifications|process|threads)\\.(gpu_(vmm|fabric|staged|and_host)|host_and_gpu)")
  if(TOWLINE_SANITIZE)
    list(APPEND patterns
         "^conformance\\..*\\.tcp$" # tcp_streams runs the same code, and more
         "^conformance\\..*gpu_vmm" "^(gpu_transfers|ep\\.gpu)\\..*hip" # so does gpu_ipc on CUDA
         "^faults\\.paths\\.gpu$" "warp64"
         "^conformance\\.(leases|peers|resharding)\\.gpu_tcp"
         "^conformance\\.(data|leases|peers|regions|resharding)\\.gpu_fabric"
         # Lending host memory changes only how a READ's bytes move.
         "^conformance\\.(descriptors|fairness|notifications|peers|resharding|threads)\\.shm_mapped$"
         "^conformance\\.(access|peers)\\.gpu_rdma$" "^conformance\\.completion\\.ucx_nics$"
         # Most of their time goes to stretching each agent's secret.
         "^conformance\\.(access|data|notifications|peers|regions)\\.tls$")
  endif()
  if(TOWLINE_SANITIZE MATCHES thread) # these differ in bytes and formats, and not in threads
    list(APPEND patterns "\\.tls$" "gpu_tcp" "^stores\\.file.*(direct|atomic|threads)"
         "^conformance\\.(data|fairness|notifications|peers|process|regions|threads)\\.gpu"
         "^conformance\\.(leases\\.gpu_ipc|completion\\.gpu_rdma|access\\.libfabric$)"
         "^conformance\\.(data|leases|peers)\\.shm$" "^conformance\\.resharding\\."
         "^rdma\\.(plugin|choice|paths\\.libfabric)" "^ep\\.gpu\\.(mixed|fabric)" "^gpu\\.gather$"
         "^conformance\\.(access\\.(gpu_fabric|libfabric_direct)|(peers|notifications)\\.libfabric$)")
  endif()
  list(JOIN patterns | pattern)
  set_on_tests(LABELS exhaustive "${pattern}")
endfunction()

# CTest starts the highest COST first, so that no long test runs alone at the end.
function(order_tests)
  set_on_tests(COST 60 "^(faults\\.paths|ep\\.gpu\\..*|python\\.(limits|ep_membership|gpu\\..*))$")
  set_on_tests(COST 60 "^python\\.(s3_and_azure|directory)\\.")
  set_on_tests(COST 20 "^(injection\\.|gpu_transfers\\.stress|python\\.(ep_(calls|losses)|files))")
  set_on_tests(COST 10 "^(conformance\\.(access\\.gpu|process)|python\\.(listener|nixl_tr|cli))")
endfunction()

# Each folder calls this after it has added its tests.
function(schedule_tests)
  if(NOT TOWLINE_SANITIZE AND NOT TOWLINE_COVERAGE)
    label_repeats()
  endif()
  label_exhaustive()
  order_tests()
endfunction()
