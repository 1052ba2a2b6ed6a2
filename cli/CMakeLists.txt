towline_dependency(jansson HEADER jansson.h LIBRARY libjansson.a jansson
                   DEBIAN libjansson-dev libjansson4)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.c)
add_executable(towline_cli ${sources})
target_include_directories(towline_cli PRIVATE .)
target_link_libraries(towline_cli PRIVATE nixl_internal jansson)
set_target_properties(towline_cli PROPERTIES OUTPUT_NAME towline
                                             RUNTIME_OUTPUT_DIRECTORY "${CMAKE_BINARY_DIR}")
if(SKBUILD)
  install(TARGETS towline_cli DESTINATION "${SKBUILD_SCRIPTS_DIR}")
else()
  install(TARGETS towline_cli)
endif()
