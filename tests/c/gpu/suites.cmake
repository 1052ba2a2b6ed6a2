# The GPU layer under each stand-in, and its kernel under the emulation.

foreach(suite choice files gather memory sharing work)
  add_executable(gpu_${suite} gpu/${suite}.c)
  target_link_libraries(gpu_${suite} PRIVATE test_support standin)
  add_dependencies(gpu_${suite} standins)
endforeach()

foreach(pose cuda-12.8 cuda-13.0 hip-6.3 hip-7.1)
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
