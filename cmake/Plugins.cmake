# Plugins are shared objects that the library loads on demand; src/platform/loader.c finds them.
# Each has a folder of its own below src/, with a CMakeLists.txt, which keeps it out of the library.

set(TOWLINE_PLUGIN_BUILD_DIR "${PROJECT_BINARY_DIR}/plugins")
add_custom_target(towline_plugins)

# towline_plugin(<name> <sources>... [LIBRARIES <targets>...])
# Makes towline-<name>.so, unless one of the libraries, an OPTIONAL dependency, is missing.
function(towline_plugin name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" LIBRARIES)
  foreach(library ${arg_LIBRARIES})
    if(NOT TARGET ${library})
      message(WARNING "Building without the ${name} plugin, which needs ${library}")
      return()
    endif()
  endforeach()
  set(target towline-${name})
  add_library(${target} MODULE ${arg_UNPARSED_ARGUMENTS} "${PROJECT_SOURCE_DIR}/src/platform/error.c")
  target_include_directories(${target} PRIVATE "${PROJECT_SOURCE_DIR}/include"
                                               "${PROJECT_SOURCE_DIR}/src")
  target_compile_definitions(${target} PRIVATE TL_API=) # its copy of error.c stays private
  target_link_libraries(${target} PRIVATE ${arg_LIBRARIES})
  target_link_options(${target} PRIVATE LINKER:--exclude-libs,ALL)
  set_target_properties(${target} PROPERTIES PREFIX ""
                                             LIBRARY_OUTPUT_DIRECTORY "${TOWLINE_PLUGIN_BUILD_DIR}")
  add_dependencies(towline_plugins ${target})
  if(SKBUILD)
    install(TARGETS ${target} DESTINATION towline/plugins)
  else()
    install(TARGETS ${target} DESTINATION "${CMAKE_INSTALL_LIBDIR}/towline")
  endif()
endfunction()

# Adds every plugin's folder, and takes its files out of the list of sources.
function(towline_add_plugins sources)
  file(GLOB_RECURSE lists CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/src/CMakeLists.txt")
  foreach(list ${lists})
    get_filename_component(folder "${list}" DIRECTORY)
    file(GLOB_RECURSE its_sources "${folder}/*.c")
    list(REMOVE_ITEM ${sources} ${its_sources})
    add_subdirectory("${folder}")
  endforeach()
  set(${sources} "${${sources}}" PARENT_SCOPE)
endfunction()
