# A downstream project's use of the installed library. tests/gpu/check-headers builds it.
cmake_minimum_required(VERSION 3.20)
project(consumer LANGUAGES C)

find_package(towline 0.1 CONFIG REQUIRED)
add_executable(hello ../../examples/hello.c)
target_link_libraries(hello PRIVATE towline::towline)
