# What C users install, as two components that can be packaged apart.
#   library  the libraries, plugins, program, host headers, pkg-config file and CMake package
#   device   the device primitives, which link nothing, with a CMake package of their own
# Every path is relative, so the installed tree can be moved.

add_library(towline_device INTERFACE)
add_library(towline::device ALIAS towline_device)
set_target_properties(towline_device PROPERTIES EXPORT_NAME device)
target_include_directories(towline_device INTERFACE "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>")

if(SKBUILD)
  install(DIRECTORY include/towline DESTINATION towline/include)
  if(TOWLINE_BUNDLE)
    install(DIRECTORY "${TOWLINE_BUNDLE}/licenses/"
            DESTINATION "${SKBUILD_METADATA_DIR}/licenses/bundled")
    install(DIRECTORY "${TOWLINE_BUNDLE}/ucx" DESTINATION "${TOWLINE_PLUGIN_INSTALL_DIR}" OPTIONAL)
  endif()
  return()
endif()

add_library(towline::towline ALIAS towline)
add_library(towline::static ALIAS towline_static)
set_target_properties(towline_static PROPERTIES EXPORT_NAME static)
foreach(target towline towline_static)
  target_include_directories(${target} PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>")
endforeach()

include(CMakePackageConfigHelpers)
set(version_file "${PROJECT_BINARY_DIR}/towlineConfigVersion.cmake")
write_basic_package_version_file("${version_file}" COMPATIBILITY SameMinorVersion)

set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/towline")
install(TARGETS towline towline_static EXPORT towline
        INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(DIRECTORY include/towline TYPE INCLUDE PATTERN device EXCLUDE)
install(EXPORT towline NAMESPACE towline:: FILE towlineTargets.cmake DESTINATION "${package_dir}")
install(FILES cmake/towlineConfig.cmake "${version_file}" DESTINATION "${package_dir}")

install(TARGETS towline_device EXPORT towline_device
        INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(DIRECTORY include/towline/device DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}/towline"
        COMPONENT device)
install(EXPORT towline_device NAMESPACE towline:: FILE towline_deviceConfig.cmake
        DESTINATION "${package_dir}_device" COMPONENT device)
install(FILES "${version_file}" RENAME towline_deviceConfigVersion.cmake
        DESTINATION "${package_dir}_device" COMPONENT device)

file(RELATIVE_PATH headers_from_libraries "${CMAKE_INSTALL_FULL_LIBDIR}"
     "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
configure_file(cmake/towline.pc.in towline.pc @ONLY)
install(FILES "${PROJECT_BINARY_DIR}/towline.pc" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")
