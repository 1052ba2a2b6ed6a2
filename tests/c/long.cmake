# The label `long`: the tests that loop, with more rounds than a change can wait for.

function(add_long_test name program)
  add_extra_test(long.${name} long "${CMAKE_CURRENT_SOURCE_DIR}/rdma/on-tcp" "${TOWLINE_RDMA_PREFIX}"
                 $<TARGET_FILE:${program}> ${ARGN})
  set_tests_properties(long.${name} PROPERTIES ENVIRONMENT TEST_LONG=1 SKIP_RETURN_CODE 77)
endfunction()

set(transports shm tcp tls ucx libfabric)
if(TOWLINE_SANITIZE MATCHES address)
  foreach(setup ${transports})
    add_long_test(kills.${setup} conformance_peers ${setup} a_peer_killed_*)
    add_long_test(restarts.${setup} conformance_peers ${setup} a_peer_that_restarts_*)
  endforeach()
  foreach(scenario tls weights experts_shm experts_tcp)
    add_extra_test(long.injection.${scenario} long fail_in_turn ${scenario})
  endforeach()
elseif(NOT TOWLINE_SANITIZE) # these measure the heap, which a sanitizer replaces
  foreach(setup ${transports})
    add_long_test(leaks.${setup} conformance_process ${setup} small_writes_*)
  endforeach()
  foreach(engine auto threads)
    add_extra_test(long.stores.${engine} long stores_contract file engine=${engine})
    set_tests_properties(long.stores.${engine} PROPERTIES ENVIRONMENT TEST_LONG=1)
  endforeach()
endif()
