# A fetched package brings only headers that are of use; the libraries are then the system's.
towline_dependency(libcurl OPTIONAL HEADER curl/curl.h LIBRARY libcurl.so libcurl.so.4
                   DEBIAN libcurl4-openssl-dev)
towline_dependency(objects_libcrypto OPTIONAL HEADER openssl/evp.h
                   LIBRARY libcrypto.so libcrypto.so.3 DEBIAN libssl-dev)
file(GLOB sources CONFIGURE_DEPENDS *.c)
towline_plugin(objects ${sources} ../../platform/fd.c ../../platform/text.c
               LIBRARIES libcurl objects_libcrypto Threads::Threads)
