# Defines the target libaws: AWS's C libraries, which few systems package.
#
# They are compiled while CMake configures, into the dependency folder, so that builds which share
# that folder compile them once. A wheel's bundle already has them.

set(TOWLINE_AWS_SOURCES "" CACHE PATH "The source package of awscrt, unpacked; by default it is fetched")

# Sets `sources` to a folder with the sources, or to nothing.
function(towline_find_aws_sources sources)
  set(folder "${TOWLINE_AWS_SOURCES}")
  if(NOT folder)
    set(folder "${TOWLINE_DEPENDENCY_DIR}/awscrt")
    if(TOWLINE_FETCH_DEPENDENCIES) # without Python_EXECUTABLE, the script takes python3
      execute_process(COMMAND sh "${PROJECT_SOURCE_DIR}/tools/fetch-aws-sources" "${folder}"
                              ${Python_EXECUTABLE})
    endif()
  endif()
  if(EXISTS "${folder}/PKG-INFO")
    set(${sources} "${folder}" PARENT_SCOPE)
  endif()
endfunction()

# Sets `prefix` to where the libraries are installed.
function(towline_build_aws sources prefix)
  set(project "${PROJECT_SOURCE_DIR}/cmake/aws")
  get_target_property(openssl libcrypto INTERFACE_INCLUDE_DIRECTORIES)
  file(SHA256 "${project}/CMakeLists.txt" recipe)
  file(SHA256 "${sources}/PKG-INFO" version)
  string(SHA256 key "${recipe} ${version} ${CMAKE_C_COMPILER} ${CMAKE_C_FLAGS} ${openssl}")
  string(SUBSTRING ${key} 0 12 key)
  set(folder "${TOWLINE_DEPENDENCY_DIR}/aws-${key}")
  set(${prefix} "${folder}" PARENT_SCOPE)
  file(LOCK "${folder}" DIRECTORY GUARD FUNCTION)
  if(EXISTS "${folder}/ready")
    return()
  endif()
  message(STATUS "Building AWS's C libraries")
  cmake_host_system_information(RESULT cores QUERY NUMBER_OF_LOGICAL_CORES)
  set(work "${folder}/work")
  file(REMOVE_RECURSE "${work}")
  execute_process(COMMAND "${CMAKE_COMMAND}" -S "${project}" -B "${work}" -G "${CMAKE_GENERATOR}"
                          "-DCMAKE_MAKE_PROGRAM=${CMAKE_MAKE_PROGRAM}" --no-warn-unused-cli
                          "-DCMAKE_TOOLCHAIN_FILE=${CMAKE_TOOLCHAIN_FILE}"
                          "-DCMAKE_C_COMPILER=${CMAKE_C_COMPILER}" "-DCMAKE_C_FLAGS=${CMAKE_C_FLAGS}"
                          -DCMAKE_BUILD_TYPE=Release "-DCMAKE_C_FLAGS_RELEASE=-O1 -DNDEBUG"
                          "-DCMAKE_INSTALL_PREFIX=${folder}" "-DSOURCES=${sources}"
                          "-DOPENSSL_INCLUDE_DIRS=${openssl}"
                  RESULT_VARIABLE failed OUTPUT_VARIABLE log ERROR_VARIABLE log)
  if(NOT failed)
    execute_process(COMMAND "${CMAKE_COMMAND}" -E env --unset=DESTDIR
                            "${CMAKE_COMMAND}" --build "${work}" --target install --parallel ${cores}
                    RESULT_VARIABLE failed OUTPUT_VARIABLE log ERROR_VARIABLE log)
  endif()
  if(failed)
    message(FATAL_ERROR "Cannot build AWS's C libraries from ${sources}:\n${log}")
  endif()
  file(REMOVE_RECURSE "${work}")
  file(TOUCH "${folder}/ready")
endfunction()

# Needs the target libcrypto. Leaves libaws undefined if the sources cannot be had.
function(towline_aws_libraries)
  set(prefix "${TOWLINE_BUNDLE}")
  if(NOT prefix)
    towline_find_aws_sources(sources)
    if(NOT sources)
      set(remedy "let pip download awscrt, or set TOWLINE_AWS_SOURCES to its unpacked sources")
      if(TOWLINE_TESTS AND TOWLINE_CAN_FETCH)
        message(FATAL_ERROR "The tests need AWS's C libraries: ${remedy}")
      endif()
      message(WARNING "Going without AWS's C libraries: ${remedy}")
      return()
    endif()
    towline_build_aws("${sources}" prefix)
  endif()
  set(names s3-endpoints c-auth c-http c-io c-compression c-cal c-sdkutils checksums c-common)
  list(TRANSFORM names REPLACE ".+" "${prefix}/lib/libaws-\\0.a" OUTPUT_VARIABLE archives)
  add_library(libaws INTERFACE IMPORTED GLOBAL)
  target_include_directories(libaws INTERFACE "${prefix}/include")
  target_link_libraries(libaws INTERFACE ${archives} libcrypto Threads::Threads m ${CMAKE_DL_LIBS})
  target_link_options(libaws INTERFACE LINKER:--gc-sections)
endfunction()
