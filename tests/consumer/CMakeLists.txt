# A downstream project's uses of the installed library. tests/packaging/check-install builds it.
cmake_minimum_required(VERSION 3.20)
project(consumer LANGUAGES C CXX)

find_package(towline 0.1 CONFIG REQUIRED OPTIONAL_COMPONENTS device)

add_executable(hello ../../examples/hello.c)
target_link_libraries(hello PRIVATE towline::towline)

add_executable(hello_static ../../examples/hello.c same_names.c)
target_link_libraries(hello_static PRIVATE towline::static)

add_executable(copy copy.cpp)
target_compile_features(copy PRIVATE cxx_std_11)
target_compile_options(copy PRIVATE -Wall -Wextra -Werror)
target_link_libraries(copy PRIVATE towline::towline)

if(towline_device_FOUND)
  target_compile_definitions(copy PRIVATE HAVE_TOWLINE_DEVICE)
  target_link_libraries(copy PRIVATE towline::device)
endif()
