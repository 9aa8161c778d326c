// The CUDA runtime's headers include this file, which CUDA 13's wheels leave out. These are the
// marks of NVIDIA's compiler that they use.
#pragma once

#define CUDARTAPI
#define CUDART_CB
#define __host__
#define __device__
#define __cudart_builtin__
#define __device_builtin__
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_align__(bytes) __align__(bytes)
