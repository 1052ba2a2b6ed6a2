# Builds and installs AWS's C libraries for the objects plugin, as static libraries. SOURCES is from
# tools/fetch-aws-sources. cmake/Aws.cmake and the wheels' build-libraries run this project.
cmake_minimum_required(VERSION 3.20)
project(aws_libraries C)

set(crt "${SOURCES}/crt")
set(CMAKE_POLICY_DEFAULT_CMP0077 NEW) # the variables below override the libraries' options
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_INSTALL_LIBDIR lib)
set(BUILD_TESTING OFF)
set(IN_SOURCE_BUILD ON)
list(APPEND CMAKE_MODULE_PATH "${crt}/aws-c-common/cmake")
include(AwsFindPackage)
add_compile_options(-ffunction-sections -fdata-sections "-ffile-prefix-map=${crt}/=")

# aws-c-cal uses the OpenSSL that the plugin links. Static libraries need only its headers.
add_library(crypto INTERFACE IMPORTED)
target_include_directories(crypto INTERFACE ${OPENSSL_INCLUDE_DIRS})
foreach(name c-common c-sdkutils c-cal c-compression checksums)
  add_subdirectory("${crt}/aws-${name}" ${name})
endforeach()

# Every request goes through libcurl, so aws-c-io needs no TLS, and the code of aws-c-io and
# aws-c-http that the linker keeps hardly runs: optimising it would only lengthen the build.
set(BYO_CRYPTO ON)
foreach(name c-io c-http c-auth)
  add_subdirectory("${crt}/aws-${name}" ${name})
endforeach()
target_compile_options(aws-c-io PRIVATE -O0)
target_compile_options(aws-c-http PRIVATE -O0)
target_compile_options(aws-checksums PRIVATE -O2)

# The table of HTTP calls that the providers take, and the list of threads that a fork must clear.
install(FILES "${crt}/aws-c-common/include/aws/common/private/thread_shared.h"
        DESTINATION include/aws/common/private)
install(FILES "${crt}/aws-c-auth/include/aws/auth/private/credentials_utils.h"
        DESTINATION include/aws/auth/private)

# Of aws-c-s3, only the rules that map a bucket to its URL.
file(GLOB rules "${crt}/aws-c-s3/source/s3_endpoint_resolver/*.c")
add_library(aws-s3-endpoints STATIC ${rules})
target_include_directories(aws-s3-endpoints PRIVATE "${crt}/aws-c-s3/include")
target_link_libraries(aws-s3-endpoints PRIVATE aws-c-auth)
install(TARGETS aws-s3-endpoints)
install(DIRECTORY "${crt}/aws-c-s3/include/aws" DESTINATION include)
