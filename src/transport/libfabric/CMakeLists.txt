# Only the headers: the library is found when it is needed.
towline_dependency(libfabric OPTIONAL HEADER rdma/fi_rma.h DEBIAN libfabric-dev)
towline_plugin(libfabric endpoint.c messages.c plugin.c rma.c
               "${PROJECT_SOURCE_DIR}/src/platform/libraries.c"
               LIBRARIES libfabric uthash xxhash)
