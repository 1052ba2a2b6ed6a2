# Each file of pytest's is a test of CTest's, so that the files run side by side.

set(python "${PROJECT_BINARY_DIR}/venv/bin/python")
set(tools "${PROJECT_SOURCE_DIR}/tools")
set(fetched "${PROJECT_SOURCE_DIR}/build")

add_test(NAME python.install COMMAND "${CMAKE_CURRENT_SOURCE_DIR}/install" "${Python_EXECUTABLE}"
                                     "${PROJECT_BINARY_DIR}")
set_tests_properties(python.install PROPERTIES FIXTURES_SETUP python)

# The markers of pyproject.toml. Each has a fixture of its name, which fetches what its tests need.
set(markers objects cluster torch)
add_download(objects "${tools}/fetch-minio" "${fetched}/minio")
add_download(cluster "${tools}/fetch-cluster" "${fetched}/cluster")
add_download(torch "${Python_EXECUTABLE}" -m pip install --quiet torch transformers)

set(pytest "${python}" -m pytest -p no:cacheprovider)
list(JOIN markers " or " any_marker)
file(GLOB files CONFIGURE_DEPENDS test_*.py)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${files})
foreach(file ${files})
  string(REGEX REPLACE ".*/test_(.*)\\.py" "python.\\1" name "${file}")
  file(READ "${file}" text)
  set(has_unmarked_tests TRUE)
  foreach(marker ${markers})
    if(NOT text MATCHES "pytest\\.mark\\.${marker}")
      continue()
    elseif(text MATCHES "\npytestmark = [^\n]*pytest\\.mark\\.${marker}")
      set(has_unmarked_tests FALSE)
    endif()
    set(isolation "${tools}/on-loopback" --if-possible)
    if(marker STREQUAL torch) # GPT-2 has to be downloaded
      set(isolation "")
    endif()
    add_extra_test(${name}.${marker} ${marker} ${isolation} ${pytest} -m ${marker} "${file}")
    set_tests_properties(${name}.${marker} PROPERTIES FIXTURES_REQUIRED "python;${marker}")
  endforeach()
  if(has_unmarked_tests)
    add_test(NAME ${name} COMMAND ${pytest} -m "not (${any_marker})" "${file}")
    set_tests_properties(${name} PROPERTIES FIXTURES_REQUIRED python)
  endif()
endforeach()

set(gpu_tests "${PROJECT_SOURCE_DIR}/tests/gpu/python")
foreach(pose cuda-13.0 hip-7.14)
  add_test(NAME python.gpu.${pose} COMMAND ${pytest} "${gpu_tests}")
  standin_environment(environment ${pose})
  list(APPEND environment "PYTHONPATH=${CMAKE_CURRENT_SOURCE_DIR}:${gpu_tests}")
  set_tests_properties(python.gpu.${pose} PROPERTIES FIXTURES_REQUIRED python
                                                     ENVIRONMENT "${environment}")
endforeach()

# The cheapest of the real clients: NVIDIA's own binaries, on our libnixl.so.
add_download(clients "${Python_EXECUTABLE}" -m pip download --quiet --disable-pip-version-check
             --no-deps --only-binary=:all: --dest "${fetched}/nvidia/index" nixl-cu12==1.5.2)
add_extra_test(clients.nvidia clients sh -c "\"$0\" true || exit 77 && exec \"$0\" \"$@\""
               "${tools}/on-loopback" ${pytest} tests/interop/test_nvidia.py)
set_tests_properties(clients.nvidia PROPERTIES FIXTURES_REQUIRED "python;clients"
                     SKIP_RETURN_CODE 77 # no network namespace can be made
                     ENVIRONMENT "INTEROP_DOWNLOADS=${fetched}/nvidia")

# Without bytecode, every process that a test starts would compile its imports anew.
get_property(all_tests DIRECTORY PROPERTY TESTS)
set_tests_properties(${all_tests} PROPERTIES WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
                     ENVIRONMENT_MODIFICATION PYTHONDONTWRITEBYTECODE=unset:)
schedule_tests()
