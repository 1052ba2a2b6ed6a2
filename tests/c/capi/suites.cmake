# NIXL's C API, through libnixl_capi.so.

add_executable(capi_calls capi/calls.c)
target_link_libraries(capi_calls PRIVATE test_support nixl_capi)
add_test_on_standin(capi.calls cuda-13.0 capi_calls)
