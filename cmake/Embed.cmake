# Writes a list of src/memory/device/embedded.h:
#   cmake -DOUTPUT=<file.c> -DLIST=<its name> -DFILES=<name>=<path>|... -P Embed.cmake

string(REPLACE "|" ";" FILES "${FILES}")
set(text "#include \"memory/device/embedded.h\"\n")
set(entries "")
set(index 0)
foreach(file ${FILES})
  string(REGEX MATCH "^([^=]+)=(.+)$" file "${file}")
  string(APPEND entries "{\"${CMAKE_MATCH_1}\", file_${index}}, ")
  file(READ "${CMAKE_MATCH_2}" bytes HEX)
  string(REGEX REPLACE "(..)" "0x\\1," bytes "${bytes}")
  string(APPEND text "static _Alignas(64) const unsigned char file_${index}[] = {${bytes}0};\n")
  math(EXPR index "${index} + 1")
endforeach()
file(WRITE "${OUTPUT}" "${text}const struct embedded_file ${LIST}[] = {${entries}{0}};\n")
