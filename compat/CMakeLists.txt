# NIXL's native libraries. They have a folder to themselves, which users put on their library path.

file(GLOB core_sources CONFIGURE_DEPENDS core/*.c)
add_library(nixl_core OBJECT ${core_sources})
target_include_directories(nixl_core PUBLIC . "${PROJECT_SOURCE_DIR}/include"
                                     PRIVATE "${PROJECT_SOURCE_DIR}/src")
target_link_libraries(nixl_core PRIVATE xxhash uthash)

# For the Python extension, whose copy stays private.
add_library(nixl_internal STATIC)
target_link_libraries(nixl_internal PUBLIC nixl_core towline_internal)

set(TOWLINE_NIXL_INSTALL_DIR "${TOWLINE_PLUGIN_INSTALL_DIR}/nixl")
add_custom_target(nixl_libraries)

# nixl_library(<name> <sources>...) makes lib<name>.so. As in NIXL, that is its soname too.
function(nixl_library name)
  add_library(${name} SHARED ${ARGN})
  set_target_properties(${name} PROPERTIES BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "$ORIGIN"
                                           LIBRARY_OUTPUT_DIRECTORY "${TOWLINE_PLUGIN_BUILD_DIR}/nixl")
  add_dependencies(nixl_libraries ${name})
  install(TARGETS ${name} DESTINATION "${TOWLINE_NIXL_INSTALL_DIR}")
endfunction()

# The core and a private copy of Towline, which both native fronts share.
nixl_library(towline_nixl)
target_link_libraries(towline_nixl PRIVATE nixl_core towline_internal)
target_include_directories(towline_nixl INTERFACE . "${PROJECT_SOURCE_DIR}/include")
target_link_options(towline_nixl PRIVATE LINKER:--exclude-libs,ALL LINKER:-z,nodelete)

add_subdirectory(capi)
add_subdirectory(cxx)
