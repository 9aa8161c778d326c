#define HWY_TARGET_INCLUDE "backend/cpu/cpu_backend.cpp"
#include "backend/cpu/each_target.h"

#include <functional>
#include <memory>

#include "backend/cpu/attention_block.h"
#include "backend/cpu/bfloat16/unit_kernels-inl.h"
#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/delta/buffers.h"
#include "backend/host_backend.h"
#include "core/tensor.h"

HWY_BEFORE_NAMESPACE();
namespace longtune::cpu::HWY_NAMESPACE {

std::unique_ptr<Kernels> make_kernels(Workers& workers, const Bfloat16Unit* unit,
                                      PackedWeights& packed) {
  if (unit != nullptr) return std::make_unique<UnitKernels>(workers, *unit, packed);
  return std::make_unique<VectorKernels>(workers);
}

}  // namespace longtune::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace longtune {
namespace cpu {
namespace {

HWY_EXPORT(make_kernels);

class CpuBackend final : public HostBackend {
 public:
  CpuBackend(int threads, const Bfloat16Unit* unit)
      : traits_(cpu_traits(threads)),
        workers_(threads),
        kernels_(HWY_DYNAMIC_DISPATCH(make_kernels)(workers_, unit, packed_)) {
    if (unit != nullptr) traits_.bfloat16_unit = unit->traits();
  }

  Traits traits() const override { return traits_; }
  void set_workspace(Tensor bytes) override { workers_.set_workspace(bytes); }
  Kernels& kernels() override { return *kernels_; }
  void keep_packed(Tensor weights, Tensor room) override { packed_.keep(weights, room); }
  ThreadPool* thread_pool() override { return &workers_.pool(); }

 private:
  void copy_now(Tensor to, Tensor from) override {
    constexpr int64_t piece = 8 * Workers::task_values;
    workers_.for_each(divide_up(to.size(), piece), piece, [&](int64_t index) {
      const Span values = Span{0, to.size()}.part(index, piece);
      convert_on_host(to.slice_columns(values), from.slice_columns(values));
    });
  }

  Traits traits_;
  Workers workers_;
  PackedWeights packed_;
  std::unique_ptr<Kernels> kernels_;
};

}  // namespace
}  // namespace cpu

Traits cpu_traits(int threads) {
  return {.workspace_bytes = cpu::Workers::workspace_bytes(threads),
          .mixes_types = true,
          .quantized_gemm_tokens = 48,
          .attention = {{.largest_head_dim = cpu::AttentionBlock::largest_head_dim,
                         .takes_soft_cap = true}},
          .delta_scratch_values = std::bind_front(cpu::delta_scratch_values, threads)};
}

std::unique_ptr<Backend> make_cpu_backend(int threads, const cpu::Bfloat16Unit* unit) {
  return std::make_unique<cpu::CpuBackend>(threads, unit);
}

}  // namespace longtune
#endif
