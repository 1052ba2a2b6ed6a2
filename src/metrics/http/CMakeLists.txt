towline_plugin_library(libevent)
towline_plugin(http http.c LIBRARIES libevent)
