# Finds the small libraries that Towline builds with. Where one is not installed, and the system is
# Debian or Ubuntu, its package is unpacked into the build folder, which needs no root.

option(TOWLINE_FETCH_DEPENDENCIES "Unpack missing Debian packages into the build folder" ON)
set(TOWLINE_DEPENDENCY_DIR "${CMAKE_BINARY_DIR}/dependencies" CACHE PATH "Where they are unpacked")

# towline_dependency(<target> [OPTIONAL] HEADER <file> [LIBRARY <names>...] DEBIAN <packages>...)
# An optional one that cannot be had leaves the target undefined.
function(towline_dependency target)
  cmake_parse_arguments(PARSE_ARGV 1 arg OPTIONAL HEADER "LIBRARY;DEBIAN")
  set(root "${TOWLINE_DEPENDENCY_DIR}/usr")
  foreach(attempt installed fetched)
    find_path(${target}_INCLUDE_DIR ${arg_HEADER} PATHS "${root}/include")
    set(found "${${target}_INCLUDE_DIR}")
    if(found AND arg_LIBRARY)
      find_library(${target}_LIBRARY NAMES ${arg_LIBRARY}
                   PATHS "${root}/lib/${CMAKE_LIBRARY_ARCHITECTURE}")
      set(found "${${target}_LIBRARY}")
    endif()
    if(found OR attempt STREQUAL "fetched" OR NOT TOWLINE_FETCH_DEPENDENCIES)
      break()
    endif()
    message(STATUS "Fetching ${arg_DEBIAN}")
    execute_process(COMMAND sh "${PROJECT_SOURCE_DIR}/tools/unpack-debian-packages"
                            "${TOWLINE_DEPENDENCY_DIR}" ${arg_DEBIAN})
  endforeach()
  if(NOT found)
    list(GET arg_DEBIAN 0 package)
    if(arg_OPTIONAL)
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
  endif()
endfunction()
