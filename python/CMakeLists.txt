find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.SABIModule)

file(GLOB sources CONFIGURE_DEPENDS native/*.c)
python_add_library(_native MODULE USE_SABI 3.11 WITH_SOABI ${sources})
target_link_libraries(_native PRIVATE towline_internal)
# Its copy of the library stays private, so that it cannot clash with a libtowline in the process.
target_link_options(_native PRIVATE LINKER:--exclude-libs,ALL)
install(TARGETS _native DESTINATION towline)
