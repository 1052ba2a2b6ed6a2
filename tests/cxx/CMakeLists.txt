# NIXL's C++ API. The program is C++17, which the headers promise to work with.

add_executable(nixl_front front.cpp)
set_target_properties(nixl_front PROPERTIES CXX_STANDARD 17 CXX_EXTENSIONS OFF)
target_link_libraries(nixl_front PRIVATE nixl)
add_test(NAME nixl.cxx COMMAND nixl_front)
set_tests_properties(nixl.cxx PROPERTIES TIMEOUT 240)
