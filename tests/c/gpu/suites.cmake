# The GPU layer under each stand-in, and its kernel under the emulation.

foreach(suite choice files gather memory real_hip sharing work)
  add_executable(gpu_${suite} gpu/${suite}.c)
  target_link_libraries(gpu_${suite} PRIVATE test_support standin)
  add_dependencies(gpu_${suite} standins)
endforeach()

foreach(pose cuda-12.8 cuda-13.0 hip-6.3 hip-7.1 hip-7.14)
  standin_environment(environment ${pose})
  foreach(suite files memory sharing work)
    add_test(NAME gpu.${suite}.${pose} COMMAND gpu_${suite})
    set_tests_properties(gpu.${suite}.${pose} PROPERTIES ENVIRONMENT "${environment}")
  endforeach()
endforeach()

target_compile_definitions(gpu_choice PRIVATE "STANDIN_FOLDER=\"$<TARGET_FILE_DIR:standin>\"")
add_test(NAME gpu.choice COMMAND gpu_choice)

target_link_libraries(gpu_gather PRIVATE gpu_emulation)
add_test(NAME gpu.gather COMMAND gpu_gather)

# tools/check-kernels makes the other comparisons, whose headers have to be fetched.
find_path(TOWLINE_CUDA_INCLUDE cudaTypedefs.h HINTS ENV CUDA_HOME PATHS /usr/local/cuda
          PATH_SUFFIXES include)
find_program(TOWLINE_CXX NAMES c++ clang++)
if(TOWLINE_CUDA_INCLUDE AND TOWLINE_CXX)
  add_test(NAME gpu.declarations
           COMMAND ${TOWLINE_CXX} -std=c++17 -fsyntax-only "-I${PROJECT_SOURCE_DIR}/src"
                   "-I${TOWLINE_CUDA_INCLUDE}" "${CMAKE_CURRENT_SOURCE_DIR}/declarations/cuda.cpp")
else()
  message(STATUS "Not comparing Towline's declarations with cuda.h: that needs it, and C++")
endif()
