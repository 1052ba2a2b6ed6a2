# What find_package(towline CONFIG) loads.
#   towline::towline  the shared library
#   towline::static   the static library
#   towline::device   the device primitives, if they are installed: the component `device`

include("${CMAKE_CURRENT_LIST_DIR}/towlineTargets.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/../towline_device/towline_deviceConfig.cmake" OPTIONAL)

set(towline_library_FOUND TRUE)
if(TARGET towline::device)
  set(towline_device_FOUND TRUE)
else()
  set(towline_device_FOUND FALSE)
endif()
foreach(towline_component ${towline_FIND_COMPONENTS})
  if(towline_FIND_REQUIRED_${towline_component} AND NOT towline_${towline_component}_FOUND)
    set(towline_FOUND FALSE)
    set(towline_NOT_FOUND_MESSAGE "Towline's component '${towline_component}' is not installed")
  endif()
endforeach()
unset(towline_component)
