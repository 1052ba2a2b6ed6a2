# Plugins are shared objects that the library loads on demand; src/platform/loader.c finds them.
# Each has a folder of its own below src/, with a CMakeLists.txt, which keeps it out of the library.

set(TOWLINE_PLUGIN_BUILD_DIR "${PROJECT_BINARY_DIR}/plugins")
if(SKBUILD)
  set(TOWLINE_PLUGIN_INSTALL_DIR towline/plugins)
else()
  set(TOWLINE_PLUGIN_INSTALL_DIR "${CMAKE_INSTALL_LIBDIR}/towline")
endif()
add_custom_target(towline_plugins)
install(DIRECTORY "${TOWLINE_PLUGIN_BUILD_DIR}/lib" DESTINATION "${TOWLINE_PLUGIN_INSTALL_DIR}"
        OPTIONAL)

# towline_plugin_library(<target>...) finds the libraries that plugins link. A fetched package's
# libNAME.so leads nowhere if the system has the library without its headers, so each is also sought
# by its soname. src/platform/loader.c names the same packages in its errors.
function(towline_plugin_library)
  set(libcrypto HEADER openssl/evp.h LIBRARY libcrypto.so libcrypto.so.3 DEBIAN libssl-dev)
  set(libssl HEADER openssl/ssl.h LIBRARY libssl.so libssl.so.3 DEBIAN libssl-dev)
  set(libcurl HEADER curl/curl.h LIBRARY libcurl.so libcurl.so.4 DEBIAN libcurl4-openssl-dev)
  set(libevent HEADER event2/http.h LIBRARY libevent.so libevent-2.1.so.7 DEBIAN libevent-dev)
  set(libexpat HEADER expat.h LIBRARY libexpat.so libexpat.so.1 DEBIAN libexpat1-dev)
  set(libjansson HEADER jansson.h LIBRARY libjansson.so libjansson.so.4 DEBIAN libjansson-dev)
  set(liburing HEADER liburing.h LIBRARY liburing.so.2 DEBIAN liburing-dev)
  foreach(target ${ARGN})
    towline_dependency(${target} OPTIONAL ${${target}})
  endforeach()
endfunction()

# Puts the libraries that the system lacks in lib/ beside the plugin, since the folder that they were
# fetched to may not outlive the build.
function(towline_carry_libraries target)
  # The system's folder is first, so that a library that is installed later, and gets security
  # updates, takes over. DT_RPATH, unlike DT_RUNPATH, also serves the libraries' own needs.
  set_target_properties(${target} PROPERTIES BUILD_WITH_INSTALL_RPATH ON
                        INSTALL_RPATH "/usr/lib/${CMAKE_LIBRARY_ARCHITECTURE};$ORIGIN/lib")
  target_link_options(${target} PRIVATE LINKER:--disable-new-dtags)
  add_custom_command(TARGET ${target} POST_BUILD VERBATIM
                     COMMAND sh "${PROJECT_SOURCE_DIR}/tools/carry-libraries" $<TARGET_FILE:${target}>
                             "${TOWLINE_DEPENDENCY_DIR}" ${CMAKE_LIBRARY_ARCHITECTURE}
                             "${TOWLINE_PLUGIN_BUILD_DIR}/lib")
endfunction()

# towline_plugin(<name> <sources>... [LIBRARIES <targets>...])
# Makes towline-<name>.so, unless one of the libraries, an OPTIONAL dependency, is missing.
function(towline_plugin name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" LIBRARIES)
  set(carries FALSE)
  foreach(library ${arg_LIBRARIES})
    if(NOT TARGET ${library})
      message(WARNING "Building without the ${name} plugin, which needs ${library}")
      return()
    endif()
    get_target_property(is_fetched ${library} TOWLINE_FETCHED)
    if(is_fetched)
      set(carries TRUE)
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
  if(carries)
    towline_carry_libraries(${target})
  elseif(NOT TOWLINE_BUNDLE) # a library may be where only CMake looks, such as a conda prefix
    set_target_properties(${target} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
  endif()
  install(TARGETS ${target} DESTINATION "${TOWLINE_PLUGIN_INSTALL_DIR}")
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
