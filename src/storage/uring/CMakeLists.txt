towline_dependency(liburing OPTIONAL HEADER liburing.h LIBRARY liburing.so.2
                   DEBIAN liburing-dev liburing2)
towline_plugin(uring uring.c LIBRARIES liburing)
