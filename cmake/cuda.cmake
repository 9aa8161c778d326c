# The CUDA back end. It needs no toolkit: the driver and NVRTC are found at run time.

# Writes the headers as one string literal. NVRTC has no include path, so each must come after those
# that it includes, and those lines are left out.
function(longtune_embed output)
  set(text "")
  foreach(header IN LISTS ARGN)
    set(path "${PROJECT_SOURCE_DIR}/src/backend/${header}.h")
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${path}")
    file(READ "${path}" part)
    string(REGEX REPLACE "#(include|pragma once)[^\n]*" "" part "${part}")
    string(APPEND text "#line 1 \"${header}.h\"\n${part}")
  endforeach()
  file(CONFIGURE OUTPUT "${output}" CONTENT "R\"source(@text@)source\"\n" @ONLY)
endfunction()

longtune_embed(embedded/fused_source.inc
  cuda/device/primitives dropout moment_blocks
  cuda/device/arguments cuda/device/delta/arguments cuda/fused_list cuda/device/pack cuda/device/memory
  cuda/device/team cuda/device/elementwise cuda/device/sums cuda/device/norms cuda/device/rotary
  cuda/device/softmax cuda/device/decoding cuda/device/sampling cuda/device/moments
  cuda/device/quantized cuda/device/matmul_attention cuda/device/gates cuda/device/routing
  cuda/device/tiles cuda/device/grouped_gemm cuda/device/delta/tokens cuda/device/delta/chunks
  cuda/device/gpu)

longtune_library(longtune_cuda src/backend/cuda/*.cpp)
target_include_directories(longtune_cuda PRIVATE "${PROJECT_BINARY_DIR}/embedded")
target_link_libraries(longtune_cuda
  PUBLIC longtune_torch_backend PRIVATE longtune_libtorch ${CMAKE_DL_LIBS})
