towline_plugin_library(liburing)
towline_plugin(uring uring.c LIBRARIES liburing)
