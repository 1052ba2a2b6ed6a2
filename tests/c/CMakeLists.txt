towline_dependency(cmocka HEADER cmocka.h LIBRARY cmocka DEBIAN libcmocka-dev libcmocka0)

add_subdirectory(standin)

file(GLOB support_sources CONFIGURE_DEPENDS support/*.c)
add_library(test_support STATIC ${support_sources})
target_include_directories(test_support PUBLIC .)
target_link_libraries(test_support PUBLIC towline_internal cmocka standin)
add_dependencies(test_support standins)
if(TARGET towline-tls)
  target_compile_definitions(test_support PUBLIC HAS_TLS_PLUGIN)
endif()
if(TOWLINE_SANITIZE)
  target_compile_definitions(test_support PUBLIC SANITIZED)
endif()
if(TOWLINE_SANITIZE MATCHES thread)
  target_compile_definitions(test_support PUBLIC THREAD_SANITIZED)
endif()

# The test programs find the plugins beside them.
add_dependencies(test_support towline_plugins)
file(CREATE_LINK "${TOWLINE_PLUGIN_BUILD_DIR}" "${CMAKE_CURRENT_BINARY_DIR}/plugins" SYMBOLIC)

# Makes a program of each file in the folder, and a test of it for each set-up that is given.
function(add_suites folder)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.c)
  foreach(source ${sources})
    get_filename_component(suite ${source} NAME_WE)
    set(program ${folder}_${suite})
    add_executable(${program} ${source})
    target_link_libraries(${program} PRIVATE test_support)
    foreach(setup ${ARGN})
      add_test(NAME ${folder}.${suite}.${setup} COMMAND ${program} ${setup})
    endforeach()
    if(NOT ARGN)
      add_test(NAME ${folder}.${suite} COMMAND ${program})
    endif()
  endforeach()
endfunction()

add_suites(unit)
add_suites(conformance shm shm_mapped tcp tcp_streams) # the table in support/fixture.c
foreach(suite access data mappings regions) # the others freeze a peer to keep a READ running
  add_test(NAME conformance.${suite}.shm_cma COMMAND conformance_${suite} shm_cma)
endforeach()
add_suites(faults)
add_suites(weights)
if(TARGET towline-tls)
  set(suites access blocking completion data descriptors mappings notifications peers regions)
  if(NOT TOWLINE_SANITIZE) # each of their many agents stretches the secret, which is slow there
    list(APPEND suites leases resharding)
    add_test(NAME faults.links.tls COMMAND faults_links tls)
  endif()
  foreach(suite ${suites})
    add_test(NAME conformance.${suite}.tls COMMAND conformance_${suite} tls)
  endforeach()
endif()

add_subdirectory(emulation)
add_suites(device warp32 warp64)
target_link_libraries(device_primitives PRIVATE gpu_emulation)
include(gpu/suites.cmake)

# The object stores need servers, so tests/python/test_store_contract.py runs this on those.
add_executable(stores_contract stores/contract.c)
target_link_libraries(stores_contract PRIVATE test_support)
add_test(NAME stores.file COMMAND stores_contract file)
add_test(NAME stores.file.threads COMMAND stores_contract file engine=threads)
add_test(NAME stores.file.direct COMMAND stores_contract file direct)
add_test(NAME stores.file.atomic COMMAND stores_contract file atomic)
add_test(NAME stores.file.atomic_direct COMMAND stores_contract file atomic direct engine=threads)

add_library(towline-store_ram MODULE stores/ram.c)
target_include_directories(towline-store_ram PRIVATE "${PROJECT_SOURCE_DIR}/include")
set_target_properties(towline-store_ram PROPERTIES PREFIX "" LIBRARY_OUTPUT_DIRECTORY ram)
add_executable(stores_added_kind stores/added_kind.c)
target_link_libraries(stores_added_kind PRIVATE test_support)
target_compile_definitions(stores_added_kind PRIVATE
                           RAM_PLUGIN_DIR="$<TARGET_FILE_DIR:towline-store_ram>")
add_dependencies(stores_added_kind towline-store_ram)
add_test(NAME stores.added_kind COMMAND stores_added_kind)

include(gpu_contract.cmake)
include(capi/suites.cmake)
include(ep/suites.cmake)
include(injection/suites.cmake)
add_subdirectory(../fuzz ../fuzz)
include(rdma/suites.cmake)

add_executable(hello ${PROJECT_SOURCE_DIR}/examples/hello.c)
target_link_libraries(hello PRIVATE towline)
add_test(NAME library.hello COMMAND hello)
set_tests_properties(library.hello PROPERTIES ENVIRONMENT TOWLINE_INTERFACES=lo
                     PASS_REGULAR_EXPRESSION "^hello from the owner\n$")

if(TARGET towline-tls)
  # A secret makes the shared library find its plugin.
  add_test(NAME library.plugin COMMAND hello)
  set_tests_properties(library.plugin PROPERTIES
                       ENVIRONMENT "TOWLINE_INTERFACES=lo;TOWLINE_SECRET=correct-horse-battery-staple"
                       PASS_REGULAR_EXPRESSION "^hello from the owner\n$")
endif()

add_test(NAME library.linkage
         COMMAND ${CMAKE_COMMAND} -DLIBRARY=$<TARGET_FILE:towline> -DNM=${CMAKE_NM}
                 -DOBJDUMP=${CMAKE_OBJDUMP} -DHEADERS=${PROJECT_SOURCE_DIR}/include/towline
                 -DSANITIZE=${TOWLINE_SANITIZE} -P ${CMAKE_CURRENT_SOURCE_DIR}/linkage.cmake)

schedule_tests()
set_on_tests(TIMEOUT 240 .)
include(long.cmake)

get_property(all_tests DIRECTORY PROPERTY TESTS)
# glibc counts the freed blocks that each thread caches as in use, which looks like a leak.
set_property(TEST ${all_tests} PROPERTY ENVIRONMENT_MODIFICATION
             GLIBC_TUNABLES=path_list_append:glibc.malloc.tcache_count=0)
if(TOWLINE_SANITIZE MATCHES thread)
  # By default, each process would sleep for a second as it exits, and run on after a report.
  set_property(TEST ${all_tests} APPEND PROPERTY ENVIRONMENT
               "TSAN_OPTIONS=atexit_sleep_ms=0 halt_on_error=1")
endif()
