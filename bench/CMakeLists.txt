# The one benchmark that is compiled. `make bench-cxx` runs it.

add_executable(bench_nixl_cxx EXCLUDE_FROM_ALL nixl_cxx.cpp)
set_target_properties(bench_nixl_cxx PROPERTIES CXX_STANDARD 17)
target_link_libraries(bench_nixl_cxx PRIVATE nixl towline ${CMAKE_DL_LIBS})
# A RUNPATH, unlike an RPATH, lets LD_LIBRARY_PATH choose NVIDIA's library. That library's
# descriptors are in libnixl_build.so, which it loads itself.
target_link_options(bench_nixl_cxx PRIVATE LINKER:--enable-new-dtags)
