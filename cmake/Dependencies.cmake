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

# towline_dependency(<target> [OPTIONAL] HEADER <file> [LIBRARY <names>...] DEBIAN <packages>...)
# An optional one that cannot be had leaves the target undefined.
function(towline_dependency target)
  cmake_parse_arguments(PARSE_ARGV 1 arg OPTIONAL HEADER "LIBRARY;DEBIAN")
  set(root "${TOWLINE_DEPENDENCY_DIR}/usr")
  if(TOWLINE_BUNDLE)
    list(TRANSFORM arg_LIBRARY REPLACE "\\.so.*" .a OUTPUT_VARIABLE archives)
    list(APPEND arg_LIBRARY ${archives})
    set(arg_OPTIONAL FALSE) # a wheel has every plugin
  endif()
  foreach(attempt installed fetched)
    find_path(${target}_INCLUDE_DIR ${arg_HEADER} PATHS "${root}/include")
    set(found "${${target}_INCLUDE_DIR}")
    if(found AND arg_LIBRARY)
      find_library(${target}_LIBRARY NAMES ${arg_LIBRARY}
                   PATHS "${root}/lib/${CMAKE_LIBRARY_ARCHITECTURE}")
      # find_library remembers what a folder held, and may miss what was fetched a moment ago.
      list(TRANSFORM arg_LIBRARY REPLACE "^([^.]+)$" "lib\\1.so" OUTPUT_VARIABLE files)
      find_file(${target}_LIBRARY NAMES ${files} NO_DEFAULT_PATH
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
