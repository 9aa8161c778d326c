# Defines longtune_libtorch and TORCH_VERSION from the PyTorch that Python has. find_package(Torch)
# would ask for a CUDA toolkit, which we do not need: CUDA kernels come through the dispatcher.

if(NOT Python_EXECUTABLE AND EXISTS "${PROJECT_SOURCE_DIR}/.venv/bin/python")
  set(Python_EXECUTABLE "${PROJECT_SOURCE_DIR}/.venv/bin/python")
endif()
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)

execute_process(
  COMMAND "${Python_EXECUTABLE}" -c [[
from importlib.metadata import distribution
torch = distribution("torch")
print(torch.version, torch.locate_file("torch"), sep=";", end="")]]
  OUTPUT_VARIABLE answer RESULT_VARIABLE failed ERROR_QUIET)
if(failed)
  message(FATAL_ERROR "${Python_EXECUTABLE} has no PyTorch. Run scripts/setup, or name a Python "
    "that has it with -DPython_EXECUTABLE.")
endif()
list(POP_FRONT answer TORCH_VERSION torch_folder)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${torch_folder}/version.py")
message(STATUS "Found PyTorch ${TORCH_VERSION}: ${torch_folder}")

add_library(longtune_libtorch INTERFACE IMPORTED)
# Searched last, since it holds a copy of fmt's headers that does not match the library we link.
target_compile_options(longtune_libtorch INTERFACE "SHELL:-idirafter \"${torch_folder}/include\"")
# PyTorch is built with this. Without it, classes such as RecordFunction have further members.
target_compile_definitions(longtune_libtorch INTERFACE NDEBUG)
target_link_libraries(longtune_libtorch INTERFACE
  "${torch_folder}/lib/libtorch_cpu.so" "${torch_folder}/lib/libc10.so")
