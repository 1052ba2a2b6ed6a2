# `make test` runs the tests that have no label. docs/testing.md lists the labels.

# add_extra_test(<name> <label> <command>...) adds a test that downloads, or takes minutes. CTest
# sees it only with `-C extra`, so that a plain `ctest` does neither.
function(add_extra_test name label)
  add_test(NAME ${name} CONFIGURATIONS extra COMMAND ${ARGN})
  set_tests_properties(${name} PROPERTIES LABELS ${label} TIMEOUT 3600)
endfunction()

# add_download(<fixture> <command>...) runs the command before the tests that require the fixture.
function(add_download fixture)
  add_extra_test(fetch.${fixture} ${fixture} ${ARGN})
  set_tests_properties(fetch.${fixture} PROPERTIES FIXTURES_SETUP ${fixture})
endfunction()

include(schedule.cmake)
add_subdirectory(c)
if(TOWLINE_HAS_CXX)
  add_subdirectory(cxx)
endif()
if(TOWLINE_PYTHON AND TOWLINE_CLI)
  add_subdirectory(python)
endif()

# The vendors' GPU compilers, which need no GPU.
set(compilers "${PROJECT_SOURCE_DIR}/build/gpu-compilers")
add_download(compilers "${PROJECT_SOURCE_DIR}/tools/fetch-gpu-compilers" "${compilers}")
add_extra_test(compilers.kernels compilers "${PROJECT_SOURCE_DIR}/tools/check-kernels"
               "${PROJECT_SOURCE_DIR}/build/kernels" "${compilers}"
               "-DTOWLINE_DEPENDENCY_DIR=${TOWLINE_DEPENDENCY_DIR}")
add_extra_test(compilers.headers compilers "${CMAKE_CURRENT_SOURCE_DIR}/gpu/check-headers"
               "${PROJECT_BINARY_DIR}" "${compilers}")
set_tests_properties(compilers.kernels compilers.headers PROPERTIES FIXTURES_REQUIRED compilers)
