cmake_minimum_required(VERSION 3.24)
project(longtune VERSION 0.1.0 LANGUAGES CXX)

option(LONGTUNE_TESTS "Build the C++ tests" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
find_program(CMAKE_CXX_COMPILER_LAUNCHER ccache)
add_compile_options(-Wall -Wextra -Wshadow -Wno-missing-field-initializers)

find_package(Threads REQUIRED)
find_package(fmt REQUIRED)
find_package(hwy REQUIRED)
find_package(nlohmann_json REQUIRED)

# A library of the sources in the given folders of src/.
function(longtune_library name)
  list(TRANSFORM ARGN REPLACE ".+" "${PROJECT_SOURCE_DIR}/src/\\0/*.cpp" OUTPUT_VARIABLE patterns)
  file(GLOB sources CONFIGURE_DEPENDS ${patterns})
  add_library(${name} STATIC ${sources})
  target_include_directories(${name} PUBLIC src include)
endfunction()

longtune_library(longtune_core core backend)
target_link_libraries(longtune_core PUBLIC fmt::fmt nlohmann_json::nlohmann_json)

longtune_library(longtune_cpu backend/cpu)
target_link_libraries(longtune_cpu PUBLIC longtune_core PRIVATE hwy::hwy Threads::Threads)
