# For C++ programs: find_package(longtune) and the target longtune::longtune. The install component
# is `package`.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

add_library(longtune SHARED $<TARGET_OBJECTS:longtune_engine>)
add_library(longtune::longtune ALIAS longtune)
target_link_libraries(longtune PRIVATE longtune_engine)
target_compile_features(longtune PUBLIC cxx_std_20)
target_link_options(longtune PRIVATE LINKER:--no-undefined)
set_target_properties(longtune PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})

longtune_sources(include/longtune/*.h)
target_sources(longtune PUBLIC FILE_SET HEADERS BASE_DIRS include FILES ${sources})

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/longtune)
write_basic_package_version_file(longtune-config-version.cmake COMPATIBILITY SameMinorVersion)
install(TARGETS longtune EXPORT longtune
  LIBRARY COMPONENT package FILE_SET HEADERS COMPONENT package)
install(EXPORT longtune FILE longtune-config.cmake NAMESPACE longtune::
  DESTINATION ${package_folder} COMPONENT package)
install(FILES "${PROJECT_BINARY_DIR}/longtune-config-version.cmake"
  DESTINATION ${package_folder} COMPONENT package)
