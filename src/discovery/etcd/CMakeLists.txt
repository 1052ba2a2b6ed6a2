# A fetched package brings only headers that are of use; the libraries are then the system's.
towline_dependency(etcd_libcurl OPTIONAL HEADER curl/curl.h LIBRARY libcurl.so libcurl.so.4
                   DEBIAN libcurl4-openssl-dev)
towline_dependency(etcd_libcrypto OPTIONAL HEADER openssl/evp.h LIBRARY libcrypto.so libcrypto.so.3
                   DEBIAN libssl-dev)
towline_dependency(etcd_jansson OPTIONAL HEADER jansson.h LIBRARY libjansson.so libjansson.so.4
                   DEBIAN libjansson-dev)
file(GLOB sources CONFIGURE_DEPENDS *.c)
towline_plugin(etcd ${sources} ../../platform/fd.c ../../platform/text.c
               LIBRARIES etcd_libcurl etcd_libcrypto etcd_jansson Threads::Threads)
