# The headers, and the package that find_package(towline CONFIG) loads: towline::device is the device
# primitives, which link nothing, and towline::towline is the shared library.

add_library(towline_device INTERFACE)
add_library(towline::device ALIAS towline_device)
set_target_properties(towline_device PROPERTIES EXPORT_NAME device)
target_include_directories(towline_device INTERFACE "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>")

if(SKBUILD)
  install(DIRECTORY include/towline DESTINATION towline/include)
  return()
endif()

add_library(towline::towline ALIAS towline)
target_include_directories(towline PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>")
install(TARGETS towline towline_device EXPORT towline
        INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(DIRECTORY include/towline TYPE INCLUDE)

include(CMakePackageConfigHelpers)
set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/towline")
write_basic_package_version_file(towlineConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(EXPORT towline NAMESPACE towline:: FILE towlineConfig.cmake DESTINATION "${package_dir}")
install(FILES "${PROJECT_BINARY_DIR}/towlineConfigVersion.cmake" DESTINATION "${package_dir}")
