# A fetched libssl-dev brings only headers that are of use; the libraries are then the system's.
towline_dependency(libssl OPTIONAL HEADER openssl/ssl.h LIBRARY libssl.so libssl.so.3
                   DEBIAN libssl-dev)
towline_dependency(libcrypto OPTIONAL HEADER openssl/evp.h LIBRARY libcrypto.so libcrypto.so.3
                   DEBIAN libssl-dev)
towline_plugin(tls tls.c LIBRARIES libssl libcrypto)
