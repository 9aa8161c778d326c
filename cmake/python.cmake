# The compiled part of the Python package: the target and the install component `python`.

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

longtune_sources(src/bindings/*.cpp)
nanobind_add_module(_engine NB_SUPPRESS_WARNINGS ${sources})
target_link_libraries(_engine PRIVATE longtune_engine)
set_target_properties(nanobind-static PROPERTIES COMPILE_OPTIONS -w)

# Opened only after Python has imported torch, so it needs no search path for LibTorch.
add_library(longtune_torch MODULE src/backend/torch/module.cpp)
target_link_libraries(longtune_torch PRIVATE longtune_cuda)
target_link_options(longtune_torch PRIVATE LINKER:--no-undefined)

# Each module has its own copy of the static libraries, and exports only its entry point.
set_target_properties(_engine longtune_torch PROPERTIES CXX_VISIBILITY_PRESET hidden)
set_property(TARGET _engine longtune_torch APPEND PROPERTY LINK_OPTIONS LINKER:--exclude-libs,ALL)

file(CONFIGURE OUTPUT _build.py CONTENT [[
"""What the compiled modules were built against. Written by CMake."""

TORCH_VERSION = "@TORCH_VERSION@"
]])

add_custom_target(python)
add_dependencies(python _engine longtune_torch)
install(TARGETS _engine longtune_torch DESTINATION longtune COMPONENT python)
install(FILES "${PROJECT_BINARY_DIR}/_build.py" DESTINATION longtune COMPONENT python)
