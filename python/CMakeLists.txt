find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)

file(GLOB sources CONFIGURE_DEPENDS native/*.c)
python_add_library(_native MODULE ${sources})
if(Python_SOABI MATCHES "^cpython-[0-9]+t") # free-threaded, which has no stable ABI
  set_target_properties(_native PROPERTIES SUFFIX .${Python_SOABI}.so)
else()
  # By hand, because USE_SABI needs a newer CMake than some GPU images have.
  target_compile_definitions(_native PRIVATE Py_LIMITED_API=0x030B0000)
  set_target_properties(_native PROPERTIES SUFFIX .abi3.so)
endif()
target_link_libraries(_native PRIVATE nixl_internal)
# Its copy of the library stays private, so that it cannot clash with a libtowline in the process.
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)
install(TARGETS _native DESTINATION towline)
