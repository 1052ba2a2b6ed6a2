# RDMA over the libraries' TCP providers. `on-verbs` runs the same programs in a virtual machine.

set(TOWLINE_RDMA_PREFIX "${PROJECT_SOURCE_DIR}/build/rdma" CACHE PATH
    "Where tools/fetch-rdma has put UCX and libfabric; without that, the system's are tested")

foreach(suite choice failure paths plugin)
  add_executable(rdma_${suite} rdma/${suite}.c)
  target_link_libraries(rdma_${suite} PRIVATE test_support)
endforeach()

function(add_rdma_test name program)
  add_test(NAME ${name} COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/rdma/on-tcp" "${TOWLINE_RDMA_PREFIX}"
                                $<TARGET_FILE:${program}> ${ARGN})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77)
endfunction()

foreach(library ucx libfabric)
  add_rdma_test(rdma.plugin.${library} rdma_plugin ${library} tcp)
  add_rdma_test(rdma.choice.${library} rdma_choice ${library})
  add_rdma_test(rdma.paths.${library} rdma_paths ${library})
  foreach(case after_a_cut nics_that_never_meet without_tcp another_nic a_frozen_peer)
    add_rdma_test(rdma.failure.${case}.${library} rdma_failure ${library} "${case}_*")
  endforeach()
  set(suites access completion data fairness leases notifications peers process regions resharding
             threads)
  set(direct_suites access completion data leases peers regions)
  if(TOWLINE_SANITIZE AND library STREQUAL ucx) # the rest run little other code of ours
    set(suites completion data)
    set(direct_suites completion)
  elseif(TOWLINE_SANITIZE)
    set(suites access notifications peers threads)
    set(direct_suites access data)
  endif()
  foreach(suite ${suites})
    add_rdma_test(conformance.${suite}.${library} conformance_${suite} ${library})
  endforeach()
  foreach(suite ${direct_suites})
    add_rdma_test(conformance.${suite}.${library}_direct conformance_${suite} ${library}_direct)
  endforeach()
endforeach()

foreach(suite completion data)
  add_rdma_test(conformance.${suite}.ucx_nics conformance_${suite} ucx_nics)
endforeach()

standin_environment(environment cuda-13.0)
# UCX would try to use the stand-in for CUDA itself.
add_rdma_test(ep.gpu.libfabric ep_gpu libfabric "a_peer_is_*")
set(on_standin rdma.choice.libfabric rdma.paths.libfabric ep.gpu.libfabric)
foreach(suite access completion data leases peers)
  add_rdma_test(conformance.${suite}.gpu_rdma conformance_${suite} gpu_rdma)
  list(APPEND on_standin conformance.${suite}.gpu_rdma)
endforeach()
set_tests_properties(${on_standin} PROPERTIES ENVIRONMENT "${environment}")
