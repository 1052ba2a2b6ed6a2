# The stand-in drivers without the C tests, whose libraries the check's kit does not carry.
cmake_minimum_required(VERSION 3.20)
project(standins LANGUAGES C)

set(CMAKE_BUILD_TYPE Release)
set(CMAKE_C_STANDARD 11)
set(CMAKE_C_VISIBILITY_PRESET hidden)
add_compile_definitions(_GNU_SOURCE)
find_package(Threads REQUIRED)
add_subdirectory(../../c/standin drivers)
