towline_plugin_library(libcurl libcrypto)
file(GLOB sources CONFIGURE_DEPENDS *.c)
towline_plugin(objects ${sources} ../../platform/fd.c ../../platform/option_table.c
               ../../platform/text.c
               LIBRARIES libcurl libcrypto Threads::Threads)
