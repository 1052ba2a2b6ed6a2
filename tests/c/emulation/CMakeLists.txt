add_library(gpu_emulation STATIC emulation.c)
target_include_directories(gpu_emulation PUBLIC .. "${PROJECT_SOURCE_DIR}/include")
target_compile_definitions(gpu_emulation PUBLIC "TL_DEVICE_PORT=\"emulation/port.h\"")
target_link_libraries(gpu_emulation PUBLIC Threads::Threads)
