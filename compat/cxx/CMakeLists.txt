# libnixl.so: NIXL's C++ API, with NIXL's ABI.

if(NOT TOWLINE_HAS_CXX)
  return()
endif()

nixl_library(nixl abi.cpp agent.cpp descriptors.cpp serdes.cpp)
if(TOWLINE_BUNDLE)
  target_sources(nixl PRIVATE portable.cpp)
  set_source_files_properties(portable.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
endif()
set(exports "${CMAKE_CURRENT_SOURCE_DIR}/libnixl.map")
# Most of the time to compile a file goes to the standard headers, so the files are compiled as one.
set_target_properties(nixl PROPERTIES CXX_STANDARD 20 UNITY_BUILD ON LINK_DEPENDS "${exports}")
target_include_directories(nixl PUBLIC include)
target_link_libraries(nixl PRIVATE towline_nixl)
target_compile_options(nixl PRIVATE -fno-semantic-interposition)
target_link_options(nixl PRIVATE "LINKER:--version-script=${exports}")

foreach(name nixl_build nixl_common serdes)
  nixl_library(${name} empty.c)
  target_link_libraries(${name} PRIVATE nixl)
  target_link_options(${name} PRIVATE LINKER:--no-as-needed)
endforeach()

# The build folder is laid out as the installed one is, so that clients can be built against either.
set(folder "${TOWLINE_PLUGIN_BUILD_DIR}/nixl")
file(STRINGS ../hatch_build.py nixl_version REGEX "^DEFAULT_VERSION = ")
string(REGEX MATCH "[0-9.]+" nixl_version "${nixl_version}")
configure_file(nixl.pc.in "${folder}/pkgconfig/nixl.pc" @ONLY)
file(CREATE_LINK "${CMAKE_CURRENT_SOURCE_DIR}/include" "${folder}/include" SYMBOLIC)
install(DIRECTORY include "${folder}/pkgconfig" DESTINATION "${TOWLINE_NIXL_INSTALL_DIR}")
