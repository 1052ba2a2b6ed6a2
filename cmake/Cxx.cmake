# Sets TOWLINE_HAS_CXX. Only libnixl.so is C++, and the rest must build without a compiler for it.

set(TOWLINE_HAS_CXX FALSE)
if(NOT TOWLINE_NIXL_CXX)
  return()
endif()

include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
  file(WRITE "${PROJECT_BINARY_DIR}/CMakeFiles/cxx_probe.cpp" [[
    #include <version>
    #if !defined(__cpp_lib_span) || !_GLIBCXX_USE_CXX11_ABI
    #error
    #endif
    int main() {}
  ]])
  if(NOT TOWLINE_CXX_WORKS AND cxx_std_20 IN_LIST CMAKE_CXX_COMPILE_FEATURES)
    try_compile(TOWLINE_CXX_WORKS "${PROJECT_BINARY_DIR}"
                "${PROJECT_BINARY_DIR}/CMakeFiles/cxx_probe.cpp" CXX_STANDARD 20)
  endif()
else()
  unset(CMAKE_CXX_COMPILER CACHE) # so that the next run looks again
endif()

if(CMAKE_CXX_COMPILER AND TOWLINE_CXX_WORKS)
  set(TOWLINE_HAS_CXX TRUE)
  set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
else()
  message(WARNING "libnixl.so, which NIXL's C++ clients need, is left out: it takes a C++20 "
                  "compiler with libstdc++, such as g++ 10 or later. -DTOWLINE_NIXL_CXX=OFF "
                  "silences this.")
endif()
