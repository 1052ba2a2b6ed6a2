cmake_minimum_required(VERSION 3.20)

file(STRINGS include/towline/towline.h version REGEX "#define TL_VERSION ")
string(REGEX MATCH "[0-9.]+" version "${version}")
project(towline VERSION ${version} LANGUAGES C)

option(TOWLINE_CLI "Build the towline program" ON)
option(TOWLINE_TESTS "Build the C tests and examples" OFF)
option(TOWLINE_PYTHON "Build the Python extension, as pip does" OFF)
option(TOWLINE_NIXL_CXX "Build libnixl.so, NIXL's C++ API, if there is a C++ compiler" ON)
option(TOWLINE_COVERAGE "Count the lines that run, for gcov" OFF)
option(TOWLINE_FUZZ "Build the tests for libFuzzer, with Clang" OFF)
option(TOWLINE_WERROR "Treat warnings as errors" OFF)
set(TOWLINE_SANITIZE "" CACHE STRING "Sanitizers, such as address;undefined or thread")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME library)
add_compile_definitions(_GNU_SOURCE)
add_compile_options(-Wall -Wextra -Wshadow $<$<COMPILE_LANGUAGE:C>:-Wmissing-prototypes>
                    -Wno-missing-field-initializers
                    -Wno-unused-parameter # tables fix their functions' parameters
                    -fstack-protector-strong $<$<BOOL:${TOWLINE_WERROR}>:-Werror>)
if(TOWLINE_SANITIZE)
  list(JOIN TOWLINE_SANITIZE , TOWLINE_SANITIZE)
  add_compile_options(-fsanitize=${TOWLINE_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${TOWLINE_SANITIZE})
endif()

if(TOWLINE_COVERAGE)
  add_compile_options(--coverage -O1)
  add_link_options(--coverage)
endif()
if(TOWLINE_FUZZ)
  add_compile_options(-fsanitize=fuzzer-no-link)
endif()

include(GNUInstallDirs)
include(cmake/Cxx.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Kernels.cmake)
include(cmake/Plugins.cmake)
find_package(Threads REQUIRED)
towline_dependency(xxhash HEADER xxhash.h DEBIAN libxxhash-dev)
towline_dependency(uthash HEADER uthash.h DEBIAN uthash-dev)

file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS src/*.c)
towline_add_plugins(library_sources)
add_library(towline_objects OBJECT ${library_sources})
towline_add_kernels(towline_objects)
target_include_directories(towline_objects PUBLIC include src)
target_link_libraries(towline_objects PUBLIC xxhash uthash Threads::Threads ${CMAKE_DL_LIBS})
file(RELATIVE_PATH libraries "${CMAKE_INSTALL_FULL_BINDIR}" "${CMAKE_INSTALL_FULL_LIBDIR}")
set_property(SOURCE src/platform/loader.c
             PROPERTY COMPILE_DEFINITIONS "LIBRARIES_FROM_PROGRAMS=\"${libraries}\"")
# Their loops are only of use vectorised, and fmaf() would otherwise be a call into libm.
set_property(SOURCE src/ep/cpu/arithmetic.c src/weights/cast.c
             PROPERTY COMPILE_OPTIONS -O3 -ffp-contract=off)

# For the program, the Python extension and the tests, which each carry their own copy.
add_library(towline_internal STATIC)
target_link_libraries(towline_internal PUBLIC towline_objects)

add_subdirectory(compat)

if(TOWLINE_CLI)
  add_subdirectory(cli)
endif()

if(SKBUILD OR TOWLINE_PYTHON)
  if(TOWLINE_CAN_FETCH)
    towline_fetch_python_headers()
  endif()
  add_subdirectory(python)
  # Debian's pyconfig.h includes the architecture's own, from the folder above.
  target_link_libraries(_native PRIVATE $<TARGET_NAME_IF_EXISTS:python_headers>)
endif()

if(NOT SKBUILD)
  set(version_script "${PROJECT_SOURCE_DIR}/src/libtowline.map")
  add_library(towline SHARED)
  target_link_libraries(towline PRIVATE towline_objects)
  # Never unloaded: its fork handlers stay registered.
  target_link_options(towline PRIVATE "LINKER:--version-script=${version_script}" LINKER:-z,nodelete)
  set_target_properties(towline PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0
                                           LINK_DEPENDS "${version_script}")

  # One object whose inner names are local, or they would clash with those of a program.
  set(merged "${PROJECT_BINARY_DIR}/towline.o")
  add_custom_command(OUTPUT "${merged}" DEPENDS towline_objects $<TARGET_OBJECTS:towline_objects>
                     COMMAND ${CMAKE_C_COMPILER} -r -nostdlib -o "${merged}"
                             $<TARGET_OBJECTS:towline_objects>
                     COMMAND ${CMAKE_OBJCOPY} --localize-hidden "${merged}"
                     COMMENT "Merging the static library's objects" COMMAND_EXPAND_LISTS VERBATIM)
  add_library(towline_static STATIC "${merged}")
  target_link_libraries(towline_static INTERFACE -pthread ${CMAKE_DL_LIBS})
  set_target_properties(towline_static PROPERTIES OUTPUT_NAME towline LINKER_LANGUAGE C)
endif()
include(cmake/Package.cmake)

if(TOWLINE_HAS_CXX AND NOT SKBUILD)
  add_subdirectory(bench)
endif()

if(TOWLINE_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
