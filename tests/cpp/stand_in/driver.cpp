// NVIDIA's driver. Its own cuda.h declares these functions, and gives them their versioned names.

#include <cuda.h>

#include <cctype>
#include <cstdio>
#include <stdexcept>

#include "stand_in/cubin.h"
#include "stand_in/gpu.h"
#include "stand_in/lanes.h"
#include "stand_in/operators.h"

namespace longtune::stand_in {
namespace {

Handles<Cubin> modules;

CUcontext primary_context() { return reinterpret_cast<CUcontext>(&gpu()); }

template <typename Body>
CUresult after_init(Body body) {
  expect(gpu().initialised, "cuInit comes first");
  if (!gpu().initialised) return CUDA_ERROR_NOT_INITIALIZED;
  try {
    body();
    return CUDA_SUCCESS;
  } catch (const std::bad_alloc&) {
    return CUDA_ERROR_OUT_OF_MEMORY;
  } catch (const std::invalid_argument&) {
    return CUDA_ERROR_INVALID_VALUE;
  }
}

template <typename Body>
CUresult in_context(Body body) {
  return after_init([&] {
    require(gpu().context_thread == std::this_thread::get_id(), "a context is current");
    body();
  });
}

template <typename Body>
CUresult of_device(CUdevice device, Body body) {
  return after_init([&] {
    require(device == 0, "a device is one that the driver has");
    body();
  });
}

const Cubin::Kernel& kernel_of(CUfunction function) {
  const auto* wanted = reinterpret_cast<const Cubin::Kernel*>(function);
  bool loaded = false;
  for (const Cubin& module : modules) {
    for (const Cubin::Kernel& kernel : module.kernels) loaded = loaded || &kernel == wanted;
  }
  require(loaded, "a kernel's module is loaded");
  return *wanted;
}

// "gated_activation_backward" for the entry point longtune_GatedActivationBackward.
std::string in_words(std::string_view entry_point) {
  std::string words;
  for (const char letter : entry_point.substr(entry_point.find('_') + 1)) {
    if (std::isupper(letter) != 0 && !words.empty()) words += '_';
    words += static_cast<char>(std::tolower(letter));
  }
  return words;
}

void run_kernel(const Cubin::Kernel& kernel, unsigned blocks, unsigned threads, void* arguments) {
  require(blocks >= 1 && blocks <= INT32_MAX, "a launch has from 1 to 2^31 - 1 blocks");
  require(threads >= 1 && threads <= kernel.most_threads, "a block has threads that fit");
  require(has_kernel(kernel.name), "a kernel is compiled for the host too");
  gpu().streams.compute();
  gpu().readings.launched.insert(kernel.name);
  ++gpu().readings.fused_launches;
  if (is_broken(in_words(kernel.name))) return;
  const Shown device_memory{gpu().memory.allocations()};
  const Hidden host_memory{gpu().pinned.registrations()};
  run_on_host(kernel.name, blocks, threads, arguments);
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
extern "C" {

CUresult cuInit(unsigned flags) {
  gpu().initialised = true;
  return after_init([&] { require(flags == 0, "cuInit takes no flags"); });
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "a rule of the stand-in is broken";
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
  *version = gpu().settings.driver_version;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  return after_init([&] { *count = 1; });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return of_device(ordinal, [&] { *device = ordinal; });
}

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
  return of_device(device, [&] { std::snprintf(name, length, "Stand-in GPU"); });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return of_device(device, [&] {
    if (attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) {
      *value = gpu().settings.multiprocessors;
      return;
    }
    const bool major = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR;
    require(major || attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            "an attribute is one that the stand-in has");
    *value = major ? gpu().settings.capability / 10 : gpu().settings.capability % 10;
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return of_device(device, [&] { *context = primary_context(); });
}

CUresult cuCtxSetCurrent(CUcontext context) {
  return after_init([&] {
    require(context == primary_context(), "the context is the primary one, as PyTorch's is");
    gpu().context_thread = std::this_thread::get_id();
    take_over_pytorch();
  });
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  return in_context([&] {
    *free = gpu().memory.free_bytes();
    *total = gpu().settings.total_bytes;
  });
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  return in_context([&] {
    require(bytes > 0, "an allocation is not empty");
    const std::optional<Span> allocation = gpu().memory.allocate(static_cast<int64_t>(bytes));
    if (!allocation) throw std::bad_alloc{};
    *address = allocation->begin;
  });
}

CUresult cuMemFree(CUdeviceptr address) {
  return in_context([&] {
    const auto first = static_cast<int64_t>(address);
    const Span allocation = gpu().memory.allocation_around(first);
    require(!allocation.empty() && allocation.begin == first, "what is freed was allocated");
    gpu().streams.expect_no_copy_of(allocation);
    gpu().memory.free(allocation);
  });
}

CUresult cuMemHostRegister(void* pages, size_t bytes, unsigned flags) {
  return in_context([&] {
    const Span span = addresses(pages, bytes);
    require(bytes > 0 && span.begin % page_bytes() == 0, "registered memory starts a page");
    require((flags & ~CU_MEMHOSTREGISTER_PORTABLE) == 0, "registered memory is plain memory");
    if (is_broken("pinning")) throw std::bad_alloc{};
    gpu().pinned.pin(span);
  });
}

CUresult cuMemHostUnregister(void* pages) {
  return in_context([&] {
    const Span span = gpu().pinned.registration_around(addresses(pages, 1).begin);
    require(!span.empty() && pointer_to(span.begin) == pages, "what is unregistered was pinned");
    require(msync(pages, span.size(), MS_ASYNC) == 0, "pages are unregistered before they go");
    gpu().streams.expect_no_copy_of(span);
    gpu().pinned.unpin(span);
  });
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return in_context(
      [&] { gpu().streams.copy(addresses(to, bytes), addresses(from, bytes), stream); });
}

CUresult cuMemsetD32Async(CUdeviceptr address, unsigned word, size_t count, CUstream stream) {
  return in_context([&] {
    const Span bytes = addresses(address, count * sizeof(word));
    require(
        address % sizeof(word) == 0 && holds(gpu().memory.allocation_around(bytes.begin), bytes),
        "words are aligned and lie in one allocation");
    require(stream == nullptr, "words are set on PyTorch's stream");
    gpu().streams.compute();
    const Shown shown{{bytes}};
    std::fill_n(reinterpret_cast<unsigned*>(pointer_to(bytes.begin)), count, word);
  });
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  return in_context([&] {
    require(flags == CU_STREAM_NON_BLOCKING, "a stream does not hold up the default one");
    gpu().streams.create(stream);
  });
}

CUresult cuStreamDestroy(CUstream stream) {
  return in_context([&] { gpu().streams.destroy(stream); });
}

CUresult cuStreamSynchronize(CUstream stream) {
  return in_context([&] { gpu().streams.synchronize(stream); });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  return in_context([&] {
    require(flags == CU_EVENT_WAIT_DEFAULT, "a wait has no flags");
    gpu().streams.wait(stream, event);
  });
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* data) {
  return in_context([&] { gpu().streams.call_host([=] { function(data); }, stream); });
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  return in_context([&] {
    require(flags == CU_EVENT_DISABLE_TIMING, "an event takes no time stamp");
    gpu().streams.create(event);
  });
}

CUresult cuEventDestroy(CUevent event) {
  return in_context([&] { gpu().streams.destroy(event); });
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  return in_context([&] { gpu().streams.record(event, stream); });
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return in_context([&] {
    Cubin cubin = read_cubin(image);
    require(cubin.capability == gpu().settings.capability, "a cubin is for the card's capability");
    modules.create(module, std::move(cubin));
  });
}

CUresult cuModuleUnload(CUmodule module) {
  return in_context([&] { modules.destroy(module); });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return in_context([&] {
    std::vector<Cubin::Kernel>& kernels = modules.at(module).kernels;
    const auto kernel = std::find_if(kernels.begin(), kernels.end(),
                                     [&](const Cubin::Kernel& some) { return some.name == name; });
    require(kernel != kernels.end(), "a kernel is in its module");
    *function = reinterpret_cast<CUfunction>(&*kernel);
  });
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned blocks_y, unsigned blocks_z,
                        unsigned threads, unsigned threads_y, unsigned threads_z,
                        unsigned shared_bytes, CUstream stream, void** parameters, void** extra) {
  return in_context([&] {
    require(blocks_y == 1 && blocks_z == 1 && threads_y == 1 && threads_z == 1 &&
                shared_bytes == 0 && parameters != nullptr && extra == nullptr,
            "a launch has one dimension, no dynamic shared memory, and a list of parameters");
    require(stream == nullptr, "kernels run on PyTorch's stream");
    run_kernel(kernel_of(function), blocks, threads, parameters == nullptr ? nullptr : *parameters);
  });
}
}
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)

}  // namespace longtune::stand_in
