# The CUDA back end. It needs no toolkit: the driver and NVRTC are found at run time.

longtune_library(longtune_cuda src/backend/cuda/*.cpp)
target_link_libraries(longtune_cuda PUBLIC longtune_torch_backend PRIVATE longtune_libtorch)
