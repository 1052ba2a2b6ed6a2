# Only the headers: the library is found when it is needed.
towline_dependency(ucx OPTIONAL HEADER ucp/api/ucp.h DEBIAN libucx-dev)
set(platform "${PROJECT_SOURCE_DIR}/src/platform")
towline_plugin(ucx channel.c endpoint.c plugin.c survey.c "${platform}/libraries.c" "${platform}/text.c"
               LIBRARIES ucx uthash xxhash)
