towline_plugin_library(libcurl libcrypto libjansson)
file(GLOB sources CONFIGURE_DEPENDS *.c)
towline_plugin(etcd ${sources} ../../platform/curl/http_client.c ../../platform/fd.c
               ../../platform/text.c
               LIBRARIES libcurl libcrypto libjansson Threads::Threads)
