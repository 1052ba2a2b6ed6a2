# Expert parallelism, on the host and on the stand-ins for GPUs.

foreach(suite host gpu)
  add_executable(ep_${suite} ep/${suite}.c ep/rig.c)
  target_link_libraries(ep_${suite} PRIVATE test_support)
endforeach()

add_test(NAME ep.host COMMAND ep_host)
add_test_on_standin(ep.gpu.mixed.cuda-13.0 cuda-13.0 ep_gpu mixed)
add_test_on_standin(ep.gpu.tcp.hip-7.14 hip-7.14 ep_gpu tcp)
add_test_on_standin(ep.gpu.stores.hip-7.14 hip-7.14 ep_gpu mixed "a_peer_is_*")
add_test_on_standin(ep.gpu.fabric.cuda-13.0 cuda-13.0 ep_gpu fabric "*mapped*")
