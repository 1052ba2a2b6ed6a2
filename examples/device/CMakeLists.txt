# cmake -S examples/device -B build/pipe -DCMAKE_PREFIX_PATH=<where Towline is installed>
cmake_minimum_required(VERSION 3.20)
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES 80)
endif()
project(pipe LANGUAGES CUDA)

find_package(towline_device 0.1 CONFIG REQUIRED)
add_executable(pipe pipe.cu)
target_link_libraries(pipe PRIVATE towline::device)
