# Stand-ins for the GPU drivers; control.h says how a test uses them.

add_library(standin SHARED experts.c memory.c sharing.c spans.c state.c streams.c work.c
            ../emulation/emulation.c)
target_include_directories(standin PUBLIC .. ../../../src ../../../include)
target_compile_definitions(standin PRIVATE "TL_DEVICE_PORT=\"emulation/port.h\"")
target_link_libraries(standin PRIVATE Threads::Threads ${CMAKE_DL_LIBS} m)

add_custom_target(standins ALL)
function(add_standin source folder name)
  add_library(standin_${source} SHARED ${source}.c)
  target_link_libraries(standin_${source} PRIVATE standin)
  set_target_properties(standin_${source} PROPERTIES OUTPUT_NAME ${name}
                        LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}/${folder}")
  set_property(TARGET standin_${source} PROPERTY SOVERSION ${ARGN})
  add_dependencies(standins standin_${source})
endfunction()

add_standin(cuda cuda cuda 1)
add_standin(cufile cufile cufile 0)
add_standin(hip hip amdhip64 7)
add_standin(hiprtc hip hiprtc) # without a number, as in a ROCm torch

# Gives a test's ENVIRONMENT for a pose such as cuda-12.8 or hip-7.14.
function(standin_environment result pose)
  get_target_property(root standin BINARY_DIR)
  string(REGEX MATCH "^[a-z]+" folder ${pose})
  set(${result} GPU_STANDIN=${pose}
      "LD_LIBRARY_PATH=${root}:${root}/${folder}:${root}/cufile" PARENT_SCOPE)
endfunction()
