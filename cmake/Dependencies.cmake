# Finds the small libraries that Towline builds with. Where one is not installed, and the system is
# Debian or Ubuntu, its package is unpacked into the build folder, which needs no root.

option(TOWLINE_FETCH_DEPENDENCIES "Unpack missing Debian packages into the build folder" ON)
set(TOWLINE_DEPENDENCY_DIR "${CMAKE_BINARY_DIR}/dependencies" CACHE PATH "Where they are unpacked")
set(TOWLINE_BUNDLE "" CACHE PATH "The libraries that a wheel carries, from packaging/wheels")

if(TOWLINE_BUNDLE)
  set(TOWLINE_FETCH_DEPENDENCIES OFF)
  add_compile_definitions(BUNDLED_LIBRARIES)
  add_compile_options("-ffile-prefix-map=${PROJECT_SOURCE_DIR}/=")
endif()

find_program(TOWLINE_APT apt-get NO_CMAKE_FIND_ROOT_PATH)
if(TOWLINE_FETCH_DEPENDENCIES AND TOWLINE_APT)
  set(TOWLINE_CAN_FETCH TRUE)
endif()

# Sets <target>_INCLUDE_DIR, and <target>_LIBRARY if there are names. The system's come first.
function(towline_find target header names)
  foreach(variable ${target}_INCLUDE_DIR ${target}_LIBRARY)
    if(NOT EXISTS "${${variable}}") # removed since the last run
      unset(${variable} CACHE)
    endif()
  endforeach()
  set(root "${TOWLINE_DEPENDENCY_DIR}")
  set(architecture "${CMAKE_LIBRARY_ARCHITECTURE}")
  find_path(${target}_INCLUDE_DIR ${header}
            PATHS "${root}/usr/include" "${root}/usr/include/${architecture}")
  if(names)
    find_library(${target}_LIBRARY NAMES ${names} NAMES_PER_DIR)
    # find_library remembers what a folder held, and would miss what was fetched a moment ago.
    list(TRANSFORM names REPLACE "^([^.]+)$" "lib\\1.so")
    find_file(${target}_LIBRARY NAMES ${names} NO_DEFAULT_PATH
              PATHS "${root}/usr/lib/${architecture}" "${root}/lib/${architecture}")
  endif()
endfunction()

# towline_dependency(<target> [OPTIONAL] HEADER <file> [LIBRARY <names>...] DEBIAN <packages>...)
# An optional one that cannot be had leaves the target undefined. A target whose library was
# fetched has the property TOWLINE_FETCHED.
function(towline_dependency target)
  if(TARGET ${target})
    return()
  endif()
  cmake_parse_arguments(PARSE_ARGV 1 arg OPTIONAL HEADER "LIBRARY;DEBIAN")
  if(TOWLINE_BUNDLE)
    list(TRANSFORM arg_LIBRARY REPLACE "\\.so.*" .a OUTPUT_VARIABLE archives)
    list(APPEND arg_LIBRARY ${archives})
  endif()
  foreach(attempt installed fetched)
    towline_find(${target} ${arg_HEADER} "${arg_LIBRARY}")
    if(${target}_INCLUDE_DIR AND (${target}_LIBRARY OR NOT arg_LIBRARY))
      set(found TRUE)
      break()
    elseif(attempt STREQUAL "installed" AND TOWLINE_CAN_FETCH)
      message(STATUS "Fetching ${arg_DEBIAN}")
      set(unpack sh "${PROJECT_SOURCE_DIR}/tools/unpack-debian-packages")
      if(arg_LIBRARY)
        list(APPEND unpack --with-dependencies)
      endif()
      execute_process(COMMAND ${unpack} "${TOWLINE_DEPENDENCY_DIR}" ${arg_DEBIAN})
    endif()
    set(found FALSE)
  endforeach()
  if(NOT found)
    list(GET arg_DEBIAN 0 package)
    # A wheel has every plugin, and tests must not skip one that apt should have supplied.
    if(arg_OPTIONAL AND NOT TOWLINE_BUNDLE AND NOT (TOWLINE_TESTS AND TOWLINE_CAN_FETCH))
      message(WARNING "Going without ${target}: install ${package}, or its equivalent, to have it")
      return()
    endif()
    message(FATAL_ERROR "Towline needs ${arg_HEADER}: install ${package}, or its equivalent")
  endif()
  add_library(${target} INTERFACE IMPORTED GLOBAL)
  target_include_directories(${target} INTERFACE "${${target}_INCLUDE_DIR}")
  if(EXISTS "${${target}_INCLUDE_DIR}/${CMAKE_LIBRARY_ARCHITECTURE}")
    target_include_directories(${target} INTERFACE
                               "${${target}_INCLUDE_DIR}/${CMAKE_LIBRARY_ARCHITECTURE}")
  endif()
  if(arg_LIBRARY)
    target_link_libraries(${target} INTERFACE "${${target}_LIBRARY}")
    cmake_path(IS_PREFIX TOWLINE_DEPENDENCY_DIR "${${target}_LIBRARY}" NORMALIZE is_fetched)
    set_property(TARGET ${target} PROPERTY TOWLINE_FETCHED ${is_fetched})
  endif()
endfunction()

# Debian's own Python comes without its headers. Sets Python_INCLUDE_DIR if it has to fetch them.
function(towline_fetch_python_headers)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
  execute_process(COMMAND "${Python_EXECUTABLE}" -c
                          "import sysconfig; print(sysconfig.get_config_var('INCLUDEPY'), end='')"
                  OUTPUT_VARIABLE folder)
  if(EXISTS "${folder}/Python.h" OR NOT folder MATCHES "^/usr/include/")
    return()
  endif()
  cmake_path(GET folder FILENAME name)
  towline_dependency(python_headers HEADER ${name}/Python.h DEBIAN lib${name}-dev)
  set(Python_INCLUDE_DIR "${python_headers_INCLUDE_DIR}/${name}" PARENT_SCOPE)
endfunction()
