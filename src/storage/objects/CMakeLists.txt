include("${PROJECT_SOURCE_DIR}/cmake/Aws.cmake")
towline_plugin_library(libcurl libcrypto libexpat)
if(TARGET libcurl AND TARGET libcrypto AND TARGET libexpat)
  towline_aws_libraries()
endif()
file(GLOB sources CONFIGURE_DEPENDS *.c)
towline_plugin(objects ${sources} ../../platform/curl/http_client.c ../../platform/fd.c
               ../../platform/option_table.c ../../platform/system.c ../../platform/text.c
               LIBRARIES libcurl libcrypto libexpat libaws uthash xxhash Threads::Threads)
