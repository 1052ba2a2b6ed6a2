add_executable(rdma_plugin rdma/plugin.c)
target_link_libraries(rdma_plugin PRIVATE test_support)
