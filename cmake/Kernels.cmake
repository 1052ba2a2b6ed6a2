# Embeds the GPU kernels: as source, for hiprtc, and as a fat binary if there is an nvcc.
# What nvcc 12.9 builds loads on drivers of CUDA 12 and 13; what nvcc 13 builds, only on 13.

set(TOWLINE_NVCC "auto" CACHE STRING "The nvcc for the CUDA kernels: auto, none, or its path")
set(TOWLINE_CUDA_ARCHITECTURES "80;90;100;120" CACHE STRING
    "The GPUs to compile for. Others from the first on get PTX")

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

# Gives its path, and sets TOWLINE_NVCC_VERSION, if there is one.
function(towline_find_nvcc result)
  unset(TOWLINE_NVCC_VERSION CACHE)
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
    message(STATUS "Building without the CUDA kernels: transfers will use the driver's batched "
                   "copy, and expert parallelism will not run on NVIDIA's GPUs")
    return()
  endif()
  set(${result} "${nvcc}" PARENT_SCOPE)
  set(TOWLINE_NVCC_VERSION ${version} CACHE INTERNAL "")
endfunction()

# Gives <version>=<path> of the fat binary, from the caller's `nvcc`.
function(towline_cuda_image result name source)
  execute_process(COMMAND "${nvcc}" --list-gpu-code OUTPUT_VARIABLE known)
  list(GET TOWLINE_CUDA_ARCHITECTURES 0 oldest)
  set(targets -gencode=arch=compute_${oldest},code=compute_${oldest})
  foreach(architecture ${TOWLINE_CUDA_ARCHITECTURES})
    if(known MATCHES "sm_${architecture}\n")
      list(APPEND targets -gencode=arch=compute_${architecture},code=sm_${architecture})
    endif()
  endforeach()
  set(image "${PROJECT_BINARY_DIR}/embedded/${name}.fatbin")
  file(MAKE_DIRECTORY "${PROJECT_BINARY_DIR}/embedded")
  # Drivers before 12.4 cannot undo the compression that newer toolkits choose.
  add_custom_command(OUTPUT "${image}" DEPENDS "${source}" ${ARGN} VERBATIM
                     COMMAND "${nvcc}" --fatbin --no-compress --threads 0 -std=c++17 ${targets}
                             "$<$<BOOL:${TOWLINE_WERROR}>:--Werror=all-warnings>"
                             "-I${PROJECT_SOURCE_DIR}/include" "-I${PROJECT_SOURCE_DIR}/src"
                             -o "${image}" "${source}" COMMAND_EXPAND_LISTS)
  set(${result} "${TOWLINE_NVCC_VERSION}=${image}" PARENT_SCOPE)
endfunction()

# Embeds one program, as <prefix>kernel_sources and <prefix>cuda_images. Its files are below src/.
function(towline_add_program target prefix)
  set(include "${PROJECT_SOURCE_DIR}/include")
  file(GLOB primitives CONFIGURE_DEPENDS RELATIVE "${include}" "${include}/towline/device/*.h")
  set(files "")
  foreach(name ${ARGN})
    list(APPEND files "${name}=${PROJECT_SOURCE_DIR}/src/${name}")
  endforeach()
  foreach(name ${primitives})
    list(APPEND files "${name}=${include}/${name}")
  endforeach()
  list(LENGTH files count)
  if(count GREATER 33)
    message(FATAL_ERROR "Raise MOST_HEADERS in src/memory/hip/compile.c, and this limit")
  endif()
  list(TRANSFORM files REPLACE "^[^=]+=" "" OUTPUT_VARIABLE paths)
  set(image "")
  if(TOWLINE_NVCC_VERSION)
    towline_cuda_image(image ${prefix}kernels ${paths})
  endif()
  towline_embed(${target} ${prefix}kernel_sources ${files})
  towline_embed(${target} ${prefix}cuda_images ${image})
endfunction()

function(towline_add_kernels target)
  set(src "${PROJECT_SOURCE_DIR}/src")
  towline_find_nvcc(nvcc)
  set(own kernels.cu gather.h kernels.h segment.h)
  list(TRANSFORM own PREPEND memory/device/)
  towline_add_program(${target} "" ${own})
  file(GLOB steps CONFIGURE_DEPENDS RELATIVE "${src}" "${src}/ep/steps/*.h")
  towline_add_program(${target} ep_ ep/gpu/kernels.cu ep/gpu/machine.h ${steps})
  towline_embed(${target} cuda_fallbacks "add.ptx=${src}/memory/cuda/add.ptx")
endfunction()
