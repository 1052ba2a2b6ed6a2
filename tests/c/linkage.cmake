# Checks that the shared library exports the public headers' calls and nothing else, and that it
# needs only the C library.
cmake_minimum_required(VERSION 3.20)

execute_process(COMMAND ${NM} --dynamic --defined-only ${LIBRARY} OUTPUT_VARIABLE symbols
                COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL " [B-Za-z] [^\n@]+" exported "${symbols}") # "A" marks a symbol version
list(TRANSFORM exported REPLACE "^ . " "")
list(SORT exported)

file(GLOB public_headers ${HEADERS}/*.h)
foreach(path ${public_headers})
  file(READ ${path} text)
  string(APPEND header "${text}")
endforeach()
string(REGEX MATCHALL "\nTL_API [^(]+" declared "${header}")
list(TRANSFORM declared REPLACE ".*[ *](tl_[a-z_0-9]+)$" "\\1")
list(SORT declared)
if(NOT declared OR NOT exported STREQUAL declared)
  message(FATAL_ERROR "The library exports\n${exported}\nbut the headers declare\n${declared}")
endif()

execute_process(COMMAND ${OBJDUMP} -p ${LIBRARY} OUTPUT_VARIABLE headers COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "NEEDED +[^\n]+" needed "${headers}")
list(FILTER needed EXCLUDE REGEX " (libc|libdl|libpthread)\\.| ld-linux")
if(SANITIZE)
  list(FILTER needed EXCLUDE REGEX " lib(a|t|ub)san\\.")
endif()
if(needed)
  message(FATAL_ERROR "The library needs more than libc: ${needed}")
endif()
