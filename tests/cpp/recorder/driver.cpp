// NVIDIA's driver, as longtune calls it. cuda.h gives these functions their versioned names.

#include <cuda.h>

#include <array>
#include <cstdio>
#include <cstring>

#include "recorder/recording.h"

using namespace longtune::recorder;

namespace {

std::array<char, cards> primary_contexts;

void* pointer_to(CUdeviceptr address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

template <typename Value>
CUresult answer(Value* place, Value value) {
  *place = value;
  return CUDA_SUCCESS;
}

}  // namespace

// The cards.

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return answer(version, CUDA_VERSION); }
CUresult cuDeviceGetCount(int* count) { return answer(count, cards); }
CUresult cuDeviceGet(CUdevice* card, int ordinal) { return answer(card, ordinal); }
CUresult cuGetErrorString(CUresult, const char** text) { return answer(text, "from the recorder"); }

CUresult cuDeviceGetName(char* name, int room, CUdevice) {
  std::snprintf(name, room, "%s", card_name);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid* uuid, CUdevice card) {
  std::memset(uuid, card + 1, sizeof *uuid);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  return answer(value, card_attribute(attribute));
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice card) {
  return answer(context, reinterpret_cast<CUcontext>(&primary_contexts.at(card)));
}

CUresult cuDevicePrimaryCtxGetState(CUdevice card, unsigned* flags, int* active) {
  *flags = 0;
  return answer(active, has_context(card) ? 1 : 0);
}

CUresult cuCtxSetCurrent(CUcontext context) {
  select_card(static_cast<int>(reinterpret_cast<char*>(context) - primary_contexts.data()));
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return cuDevicePrimaryCtxRetain(context, current_card());
}

// NVIDIA's real libraries ask for this when they start, and give up without it.
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }

// In the place of NVML, so that a machine's real cards stay out of sight.
extern "C" int nvmlInit_v2() {
  constexpr int driver_not_loaded = 9;
  return driver_not_loaded;
}

// Memory.

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  *total = card_bytes;
  return answer(free, free_bytes());
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  *address = reinterpret_cast<CUdeviceptr>(allocate("longtune", bytes));
  return *address == 0 ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
  release("longtune", pointer_to(address));
  return CUDA_SUCCESS;
}

CUresult cuMemHostRegister(void* address, size_t bytes, unsigned) {
  pin(address, bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void* address) {
  unpin(address);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream) {
  copy("longtune", pointer_to(to), pointer_to(from), bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemsetD32Async(CUdeviceptr, unsigned, size_t, CUstream stream) {
  record("set", stream_name(stream));
  return CUDA_SUCCESS;
}

// Streams and events. All work is done as soon as it is asked for.

CUresult cuStreamCreate(CUstream* stream, unsigned) {
  return answer(stream, new_handle<CUstream>());
}

CUresult cuEventCreate(CUevent* event, unsigned) { return answer(event, new_handle<CUevent>()); }
CUresult cuStreamDestroy(CUstream) { return CUDA_SUCCESS; }
CUresult cuEventDestroy(CUevent) { return CUDA_SUCCESS; }
CUresult cuEventRecord(CUevent, CUstream) { return CUDA_SUCCESS; }
CUresult cuStreamWaitEvent(CUstream, CUevent, unsigned) { return CUDA_SUCCESS; }

CUresult cuStreamSynchronize(CUstream) {
  record("wait", "cuStreamSynchronize");
  return CUDA_SUCCESS;
}

CUresult cuLaunchHostFunc(CUstream, CUhostFn task, void* argument) {
  record("host_task");
  task(argument);
  return CUDA_SUCCESS;
}

// The fused kernels. A function's handle is its name.

CUresult cuModuleLoadData(CUmodule* module, const void*) {
  return answer(module, new_handle<CUmodule>());
}

CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }

CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
  return answer(function, reinterpret_cast<CUfunction>(strdup(name)));
}

CUresult cuLaunchKernel(CUfunction function, unsigned, unsigned, unsigned, unsigned, unsigned,
                        unsigned, unsigned, CUstream stream, void**, void**) {
  record("fused", stream_name(stream), reinterpret_cast<const char*>(function));
  return CUDA_SUCCESS;
}
