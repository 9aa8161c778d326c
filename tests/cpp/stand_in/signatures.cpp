// Holds the back end's own declarations of the driver's functions against NVIDIA's.

#include <cuda.h>

#include <type_traits>

#include "backend/cuda_driver.h"

namespace longtune::stand_in {
namespace {

using cuda::Driver;

// The same type, but that a handle's pointee has no name and an enum is an integer.
template <typename Ours, typename Theirs>
constexpr bool passed_alike() {
  if constexpr (std::is_enum_v<Theirs>) {
    return std::is_integral_v<Ours> && sizeof(Ours) == sizeof(Theirs);
  } else if constexpr (std::is_pointer_v<Ours> && std::is_pointer_v<Theirs>) {
    return passed_alike<std::remove_pointer_t<Ours>, std::remove_pointer_t<Theirs>>();
  } else {
    return std::is_same_v<Ours, Theirs> || (std::is_void_v<Ours> && std::is_class_v<Theirs>);
  }
}

template <template <typename...> typename Function, typename... Ours, typename... Theirs>
constexpr bool agree(Function<Ours...> Driver::* /*ours*/, CUresult (* /*theirs*/)(Theirs...)) {
  return (passed_alike<Ours, Theirs>() && ...);
}

static_assert(passed_alike<int, CUresult>());
static_assert(agree(&Driver::version, cuDriverGetVersion));
static_assert(agree(&Driver::device_count, cuDeviceGetCount));
static_assert(agree(&Driver::device, cuDeviceGet));
static_assert(agree(&Driver::device_name, cuDeviceGetName));
static_assert(agree(&Driver::device_attribute, cuDeviceGetAttribute));
static_assert(agree(&Driver::retain_context, cuDevicePrimaryCtxRetain));
static_assert(agree(&Driver::set_context, cuCtxSetCurrent));
static_assert(agree(&Driver::memory_info, cuMemGetInfo));
static_assert(agree(&Driver::allocate, cuMemAlloc));
static_assert(agree(&Driver::free, cuMemFree));
static_assert(agree(&Driver::pin, cuMemHostRegister));
static_assert(agree(&Driver::unpin, cuMemHostUnregister));
static_assert(agree(&Driver::copy, cuMemcpyAsync));
static_assert(agree(&Driver::set_words, cuMemsetD32Async));
static_assert(agree(&Driver::create_stream, cuStreamCreate));
static_assert(agree(&Driver::destroy_stream, cuStreamDestroy));
static_assert(agree(&Driver::call_host, cuLaunchHostFunc));
static_assert(agree(&Driver::synchronize, cuStreamSynchronize));
static_assert(agree(&Driver::wait_for_event, cuStreamWaitEvent));
static_assert(agree(&Driver::create_event, cuEventCreate));
static_assert(agree(&Driver::destroy_event, cuEventDestroy));
static_assert(agree(&Driver::record_event, cuEventRecord));
static_assert(agree(&Driver::load_module, cuModuleLoadData));
static_assert(agree(&Driver::unload_module, cuModuleUnload));
static_assert(agree(&Driver::module_function, cuModuleGetFunction));
static_assert(agree(&Driver::launch, cuLaunchKernel));

}  // namespace
}  // namespace longtune::stand_in
