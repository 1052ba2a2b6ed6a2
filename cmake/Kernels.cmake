# Embeds the GPU kernels: as source, for hiprtc, and as a fat binary if there is an nvcc.
# What nvcc 12.9 builds loads on drivers of CUDA 12 and 13; what nvcc 13 builds, only on 13.

set(TOWLINE_NVCC "auto" CACHE STRING "The nvcc for the CUDA kernels: auto, none, or its path")

# towline_embed(<target> <list> <name>=<path>...)
function(towline_embed target list)
  set(output "${PROJECT_BINARY_DIR}/embedded/${list}.c")
  set(script "${PROJECT_SOURCE_DIR}/cmake/Embed.cmake")
  list(JOIN ARGN "|" files)
  list(TRANSFORM ARGN REPLACE "^[^=]+=" "" OUTPUT_VARIABLE paths)
  add_custom_command(OUTPUT "${output}" DEPENDS "${script}" ${paths} VERBATIM
                     COMMAND ${CMAKE_COMMAND} "-DOUTPUT=${output}" -DLIST=${list}
                             "-DFILES=${files}" -P "${script}")
  target_sources(${target} PRIVATE "${output}")
endfunction()

# Gives <version>=<path> of the fat binary, or nothing.
function(towline_cuda_image result source)
  set(nvcc "${TOWLINE_NVCC}")
  if(nvcc STREQUAL "auto")
    find_program(TOWLINE_FOUND_NVCC nvcc HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES bin)
    set(nvcc "${TOWLINE_FOUND_NVCC}")
  endif()
  set(version "")
  if(nvcc AND NOT nvcc STREQUAL "none")
    # This also finds an nvcc that has no C++ compiler, or refuses the one that it has.
    execute_process(COMMAND "${nvcc}" -E -x cu /dev/null OUTPUT_QUIET ERROR_VARIABLE complaint
                    RESULT_VARIABLE failed)
    execute_process(COMMAND "${nvcc}" --version OUTPUT_VARIABLE banner ERROR_QUIET)
    if(NOT failed AND banner MATCHES "release ([0-9]+\\.[0-9]+)")
      set(version ${CMAKE_MATCH_1})
    endif()
    if(version VERSION_LESS 12)
      set(version "")
      set(problem "${nvcc} is not a working nvcc of CUDA 12 or later. ${complaint}")
      if(NOT TOWLINE_NVCC STREQUAL "auto")
        message(FATAL_ERROR "${problem}")
      endif()
      message(WARNING "${problem}")
    endif()
  endif()
  if(NOT version)
    message(STATUS "Building without the CUDA kernel; the driver's batched copy will stand in")
    set(${result} "" PARENT_SCOPE)
    return()
  endif()

  execute_process(COMMAND "${nvcc}" --list-gpu-code OUTPUT_VARIABLE known)
  set(targets -gencode=arch=compute_80,code=compute_80)
  foreach(architecture 80 90 100 120)
    if(known MATCHES "sm_${architecture}\n")
      list(APPEND targets -gencode=arch=compute_${architecture},code=sm_${architecture})
    endif()
  endforeach()
  set(image "${PROJECT_BINARY_DIR}/embedded/kernels.fatbin")
  file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/embedded")
  # Drivers before 12.4 cannot undo the compression that newer toolkits choose.
  add_custom_command(OUTPUT "${image}" DEPENDS "${source}" ${ARGN} VERBATIM
                     COMMAND "${nvcc}" --fatbin --no-compress -std=c++17 ${targets}
                             "$<$<BOOL:${TOWLINE_WERROR}>:--Werror=all-warnings>"
                             "-I${PROJECT_SOURCE_DIR}/include" "-I${PROJECT_SOURCE_DIR}/src"
                             -o "${image}" "${source}" COMMAND_EXPAND_LISTS)
  set(${result} "${version}=${image}" PARENT_SCOPE)
  set(TOWLINE_NVCC_VERSION ${version} CACHE INTERNAL "")
endfunction()

function(towline_add_kernels target)
  set(src "${PROJECT_SOURCE_DIR}/src")
  set(include "${PROJECT_SOURCE_DIR}/include")
  file(GLOB primitives CONFIGURE_DEPENDS RELATIVE "${include}" "${include}/towline/device/*.h")
  set(files "")
  foreach(name kernels.cu gather.h kernels.h segment.h)
    list(APPEND files "memory/device/${name}=${src}/memory/device/${name}")
  endforeach()
  foreach(name ${primitives})
    list(APPEND files "${name}=${include}/${name}")
  endforeach()
  list(LENGTH files count)
  if(count GREATER 33)
    message(FATAL_ERROR "Raise MOST_HEADERS in src/memory/hip/compile.c, and this limit")
  endif()
  list(TRANSFORM files REPLACE "^[^=]+=" "" OUTPUT_VARIABLE paths)
  unset(TOWLINE_NVCC_VERSION CACHE)
  towline_cuda_image(image ${paths})
  towline_embed(${target} kernel_sources ${files})
  towline_embed(${target} cuda_images ${image})
  towline_embed(${target} cuda_fallbacks "add.ptx=${src}/memory/cuda/add.ptx")
endfunction()
