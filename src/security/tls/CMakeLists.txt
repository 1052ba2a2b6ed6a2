towline_plugin_library(libssl libcrypto)
towline_plugin(tls tls.c LIBRARIES libssl libcrypto)
