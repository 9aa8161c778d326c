set(LONGTUNE_FETCH_FROM "https://github.com" CACHE STRING
  "Where to download a library that the system lacks; empty to download nothing")

# What scripts/pack-libraries made: a copy of Debian's packages in usr/, or sources.
set(packed "${PROJECT_SOURCE_DIR}/libraries")
# CMake looks into Debian's folder for a processor only if the compiler is Debian's or Ubuntu's.
set(packed_binaries "${packed}/usr/lib/${CMAKE_SYSTEM_PROCESSOR}-linux-gnu")

# Leaves a release's sources in `folder`, or the reason why not in `failure`.
function(longtune_fetch folder repository tag)
  set(failure "" PARENT_SCOPE)
  if(EXISTS "${folder}/CMakeLists.txt")
    return()
  elseif(NOT LONGTUNE_FETCH_FROM)
    set(failure "LONGTUNE_FETCH_FROM is empty" PARENT_SCOPE)
    return()
  endif()
  set(url "${LONGTUNE_FETCH_FROM}/${repository}/archive/refs/tags/${tag}.tar.gz")
  message(STATUS "Downloading ${url}")
  file(DOWNLOAD "${url}" "${folder}.tar.gz" STATUS status TLS_VERIFY ON INACTIVITY_TIMEOUT 30)
  list(POP_FRONT status code reason)
  if(NOT code EQUAL 0)
    set(failure "${url}: ${reason}" PARENT_SCOPE)
    return()
  endif()
  file(ARCHIVE_EXTRACT INPUT "${folder}.tar.gz" DESTINATION "${folder}.unpacked")
  file(GLOB top_folder "${folder}.unpacked/*")
  file(RENAME "${top_folder}" "${folder}")
endfunction()

# Takes a library from the system or from the packed ones, or else builds the release TAG of
# REPOSITORY with the options in DISABLE turned off.
function(longtune_dependency name version)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" "DEBIAN;REPOSITORY;TAG" DISABLE)
  find_package(${name} ${version} CONFIG QUIET PATHS "${packed}/usr" "${packed_binaries}/cmake")
  if(${name}_FOUND)
    cmake_path(IS_PREFIX packed "${${name}_DIR}" is_packed)
    if(is_packed)
      set(CMAKE_INSTALL_RPATH "${packed_binaries}" PARENT_SCOPE)
    endif()
    return()
  endif()
  set(release "${name}-${arg_TAG}")
  set(folder "${packed}/${release}")
  if(NOT EXISTS "${folder}")
    set(folder "${PROJECT_BINARY_DIR}/fetched/${release}")
  endif()
  longtune_fetch("${folder}" ${arg_REPOSITORY} ${arg_TAG})
  if(failure)
    message(FATAL_ERROR "longtune needs ${name} ${version} or later, which is not installed and "
      "could not be downloaded (${failure}). Install it: on Debian and Ubuntu the package is "
      "${arg_DEBIAN}. Or bring the folder that scripts/pack-libraries makes on another machine.")
  endif()
  foreach(option IN LISTS arg_DISABLE)
    set(${option} OFF CACHE BOOL "" FORCE)
  endforeach()
  set(BUILD_SHARED_LIBS OFF)
  add_subdirectory("${folder}" "${PROJECT_BINARY_DIR}/fetched/${release}.build" EXCLUDE_FROM_ALL)
endfunction()

find_package(Threads REQUIRED)

longtune_dependency(fmt 9.1 DEBIAN libfmt-dev REPOSITORY fmtlib/fmt TAG 9.1.0)
longtune_dependency(nlohmann_json 3.11
  DEBIAN nlohmann-json3-dev REPOSITORY nlohmann/json TAG v3.11.3)
longtune_dependency(hwy 1.0.3 DEBIAN libhwy-dev REPOSITORY google/highway TAG 1.0.3
  DISABLE BUILD_TESTING HWY_ENABLE_TESTS HWY_ENABLE_EXAMPLES HWY_ENABLE_CONTRIB)
if(NOT TARGET hwy::hwy)
  add_library(hwy::hwy ALIAS hwy)
endif()

if(LONGTUNE_TESTS)
  longtune_dependency(GTest 1.12
    DEBIAN libgtest-dev REPOSITORY google/googletest TAG release-1.12.1 DISABLE INSTALL_GTEST)
endif()
