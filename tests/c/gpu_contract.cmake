# The contract on GPU memory, on the stand-ins for the drivers. support/fixture.c has the set-ups.

function(add_test_on_standin name pose)
  add_test(NAME ${name} COMMAND ${ARGN})
  standin_environment(environment ${pose})
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "${environment}")
endfunction()

set(pairs gpu_ipc:cuda-13.0 gpu_vmm:hip-7.14 gpu_tcp:cuda-12.8 gpu_fabric:cuda-13.0)
if(NOT TOWLINE_SANITIZE) # the rest run no other code of ours
  list(APPEND pairs gpu_vmm:cuda-12.8 gpu_ipc:hip-6.3 gpu_staged:cuda-13.0 gpu_and_host:cuda-13.0
       host_and_gpu:hip-7.14)
endif()
foreach(pair ${pairs})
  string(REPLACE : ";" pair ${pair})
  list(GET pair 0 setup)
  list(GET pair 1 pose)
  foreach(suite access completion data leases notifications peers process regions resharding threads)
    add_test_on_standin(conformance.${suite}.${setup}.${pose} ${pose} conformance_${suite} ${setup})
  endforeach()
endforeach()

add_test_on_standin(stores.file.gpu cuda-13.0 stores_contract file gpu)
add_test_on_standin(stores.file.gpu.atomic hip-7.14 stores_contract file gpu atomic engine=threads)
add_test_on_standin(stores.file.gpudirect cuda-12.8 stores_contract file gpu direct gpudirect=on)

file(GLOB sources CONFIGURE_DEPENDS gpu_transfers/*.c)
foreach(source ${sources})
  get_filename_component(suite ${source} NAME_WE)
  add_executable(gpu_transfers_${suite} ${source})
  target_link_libraries(gpu_transfers_${suite} PRIVATE test_support gpu_emulation)
  foreach(pose cuda-13.0 hip-7.14)
    add_test_on_standin(gpu_transfers.${suite}.${pose} ${pose} gpu_transfers_${suite})
  endforeach()
endforeach()

add_test_on_standin(faults.paths.gpu cuda-13.0 faults_paths gpu_tcp "a_transfer_survives_*")
