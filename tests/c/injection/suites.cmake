# Failing each allocation and system call in turn.

add_executable(fail_in_turn injection/flows.c injection/inject.c injection/main.c)
target_link_libraries(fail_in_turn PRIVATE test_support)
file(STRINGS injection/calls.h wrapped REGEX "^WRAP")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS injection/calls.h)
list(TRANSFORM wrapped REPLACE "^WRAP\\(([a-z_0-9]+),.*" "LINKER:--wrap=\\1")
target_link_options(fail_in_turn PRIVATE ${wrapped})

if(TOWLINE_SANITIZE MATCHES address OR TOWLINE_COVERAGE) # the first sees the leaks
  foreach(scenario shm shm_mapped tcp leases listener files)
    add_test(NAME injection.${scenario} COMMAND fail_in_turn ${scenario})
  endforeach()
  # A failed system call often leaves a rank to wait out a timeout; ../long.cmake has those.
  foreach(scenario experts_shm experts_tcp)
    add_test(NAME injection.${scenario} COMMAND fail_in_turn ${scenario} *allocation*)
  endforeach()
endif()
