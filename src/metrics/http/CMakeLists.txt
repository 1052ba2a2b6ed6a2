# A fetched libevent-dev brings only headers that are of use; the library is then the system's.
towline_dependency(libevent OPTIONAL HEADER event2/http.h LIBRARY libevent.so libevent-2.1.so.7
                   DEBIAN libevent-dev)
towline_plugin(http http.c LIBRARIES libevent)
