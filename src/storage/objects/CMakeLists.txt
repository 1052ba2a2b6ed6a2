towline_plugin_library(libcurl libcrypto libexpat)
file(GLOB sources CONFIGURE_DEPENDS *.c)
towline_plugin(objects ${sources} ../../platform/curl/http_client.c ../../platform/fd.c
               ../../platform/option_table.c ../../platform/text.c
               LIBRARIES libcurl libcrypto libexpat Threads::Threads)
