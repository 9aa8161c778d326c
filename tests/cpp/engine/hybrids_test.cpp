// What delta-rule layers promise about memory and time. tests/python compares their values with a
// float64 recurrence.

#include <gtest/gtest.h>

#include "backend/cpu/cpu_backend.h"
#include "engine/tiny.h"

namespace longtune {
namespace {

class Hybrids : public testing::Test {
 protected:
  Job job_for(const Architecture& model) const {
    return {
        .model = model,
        .task = tasks::next_token,
        .workload = {.step_tokens = batch_.tokens(), .step_samples = std::ssize(batch_.samples())},
        .precision = {},
        .optimizer = OptimizerKind::sgd,
        .seed = 7};
  }

  static Layout layout_with(Keep keep, Home home, Mesh mesh = {}, int64_t tile = 8) {
    return {.tile_tokens = tile,
            .sequence_tokens = 50,
            .keep = keep,
            .homes = all_at(home),
            .mesh = mesh};
  }

  static Architecture without_attention() {
    ModelConfig config = tiny_hybrid(false).config;
    config.layers.erase(config.layers.begin() + 1);
    return {config, {}};
  }

  Architecture full_ = tiny_hybrid(false);
  Architecture quantized_ =
      tiny_hybrid(true, [](const std::string& /*name*/) { return Quantization{.block = 64}; });
  Batch batch_{{47, 3, 29, 12, 2, 44}, full_.config.vocabulary};
  Layout plain_ = layout_with(Keep::all, Home::device);
  std::unique_ptr<Backend> cpu_ = make_cpu_backend(1);
};

TEST_F(Hybrids, GiveTheSameBitsWhateverIsKeptAndWherever) {
  for (const Architecture* model : {&full_, &quantized_}) {
    const Job job = job_for(*model);
    const Outcome expected = train(*cpu_, job, plain_, batch_);
    Layout partly_resident = layout_with(Keep::all, Home::host);
    partly_resident.resident_layers = 2;
    for (const Layout& layout : {partly_resident, layout_with(Keep::attention, Home::disk),
                                 layout_with(Keep::input, Home::host)}) {
      const Outcome outcome = train_deferred(job, layout, batch_);
      EXPECT_TRUE(same_bits(outcome, expected));
      EXPECT_EQ(outcome.peak, footprint_of(job, layout, cpu_->traits()));
    }
  }
}

// In the last layout, tiles are shorter than the convolution's halo, and some are empty.
TEST_F(Hybrids, TrainOnAMeshAsOnOneDevice) {
  for (const auto& [model, layout] :
       {std::pair{&quantized_,
                  layout_with(Keep::input, Home::host, {.data = 2, .context = 2, .tensor = 2})},
        std::pair{&full_, layout_with(Keep::attention, Home::disk, {.context = 3})},
        std::pair{&full_, layout_with(Keep::all, Home::device, {.context = 10}, 2)}}) {
    const Job job = job_for(*model);
    const Outcome together = train_deferred(job, layout, batch_);
    expect_parity(together, train(*cpu_, job, plain_, batch_));
    EXPECT_EQ(together.peak, footprint_of(job, layout, cpu_->traits()));
  }
}

TEST_F(Hybrids, NothingOnTheDeviceGrowsWithTheLengthOnceActivationsAreOffloaded) {
  const Architecture model = without_attention();
  const auto device_bytes = [&](int64_t length) {
    Layout layout = layout_with(Keep::attention, Home::host, {.context = 7});
    layout.sequence_tokens = length;
    return footprint_of(job_for(model), layout, cuda_traits()).device.bytes();
  };
  EXPECT_EQ(device_bytes(1 << 20), device_bytes(1 << 10));
}

TEST_F(Hybrids, TheReserveKnowsTheirHeadsInGenerationToo) {
  for (const Task& task : {tasks::next_token, tasks::generation}) {
    Job job = job_for(full_);
    job.task = task;
    EXPECT_EQ(kernel_shapes_of(job, cuda_traits()).delta_heads,
              std::get<DeltaNetSpec>(full_.config.layers[0].mixer).heads);
  }
}

// A rank's tiles are the same on both rings. So it does no more than apply the further maps.
TEST_F(Hybrids, ALongerRingGivesARankHardlyMoreWork) {
  const Architecture model = without_attention();
  const auto rehearsed = [&](int64_t ranks, Loops loops) {
    Layout layout = layout_with(Keep::all, Home::device, {.context = ranks}, 256);
    layout.sequence_tokens = 2048 * ranks;
    Job job = job_for(model);
    job.workload.step_tokens = layout.sequence_tokens;
    return rehearse(job, layout, {}, std::array{layout.sequence_tokens}, {0, ranks}, loops).step;
  };
  const Tally few = rehearsed(2, Loops::folded);
  const Tally many = rehearsed(7, Loops::folded);
  EXPECT_EQ(many, rehearsed(7, Loops::unrolled));
  EXPECT_EQ(many.host_waits, few.host_waits);
  EXPECT_LE(many.gemm_operations, 1.01 * few.gemm_operations);
}

}  // namespace
}  // namespace longtune
