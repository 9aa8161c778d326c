#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/bucketize.h>
#include <ATen/ops/stack.h>

#include <cmath>

#include "backend/torch/torch_kernels.h"

// AdamW with 8-bit moments. At no time are there more temporaries than 12 float32 copies of the
// values, which the reserve for plain kernels covers.
namespace longtune {
namespace {

// For each value, the number of its block.
at::Tensor blocks_of(const BlockEdges& edges, const at::TensorOptions& options) {
  const at::Tensor own =
      at::arange(edges.skipped, edges.skipped + edges.count, options.dtype(at::kLong));
  const at::Tensor indices = own.floor_divide(edges.columns).mul_(edges.width);
  indices.add_(own.remainder_(edges.columns)).add_(edges.first_column);
  return indices.floor_divide_(moment_block_values).sub_(edges.first_block);
}

// Both moments after a step, before they are rounded.
class NewMoments {
 public:
  template <typename View>
  NewMoments(const CodedMoments& old, Tensor gradients, const OptimizerStep& update, View view)
      : maps_(view(old.maps)),
        blocks_(blocks_of(old.edges, maps_.options())),
        count_(old.edges.blocks) {
    const at::Tensor gradient = update.gradient_scale * view(gradients).flatten();
    const auto advanced = [&](int moment, const at::Tensor& sample, double beta) {
      const Tensor codes = moment == MeanPlaces::index ? old.mean : old.square;
      const at::Tensor entries = maps_[moment].index_select(0, view(codes).flatten().to(at::kInt));
      return entries.mul_(for_values(view(old.scales), moment)).mul_(beta).add_(sample, 1 - beta);
    };
    values_ = {advanced(MeanPlaces::index, gradient, update.beta1),
               advanced(SquarePlaces::index, gradient.square(), update.beta2)};
  }

  const at::Tensor& mean() const { return values_[MeanPlaces::index]; }
  const at::Tensor& square() const { return values_[SquarePlaces::index]; }

  at::Tensor peaks() const {
    const auto largest = [&](const at::Tensor& values) {
      return values.new_zeros({count_}).scatter_reduce_(0, blocks_, values.abs(), "amax");
    };
    return at::stack({largest(mean()), largest(square())}, 1);
  }

  at::Tensor nearest_codes(int moment, const at::Tensor& scales) const {
    const at::Tensor map = maps_[moment];
    const at::Tensor divisors = for_values(scales.clamp_min(least_moment_scale), moment);
    return at::bucketize(values_.at(moment) / divisors, (map.slice(0, 0, -1) + map.slice(0, 1)) / 2,
                         /*out_int32=*/true);
  }

 private:
  at::Tensor for_values(const at::Tensor& scales, int moment) const {
    return scales.select(1, moment).index_select(0, blocks_);
  }

  at::Tensor maps_;
  at::Tensor blocks_;
  int64_t count_;  // of blocks
  std::array<at::Tensor, 2> values_;
};

}  // namespace

void TorchKernels::optimize_coded(Tensor weights, CodedMoments moments, Tensor gradients,
                                  Tensor peaks, OptimizerStep update) {
  const NewMoments after{moments, gradients, update, [&](Tensor some) { return view(some); }};
  const auto bias = [&](double beta) { return 1 - std::pow(beta, update.step); };
  const at::Tensor spread = (after.square() / bias(update.beta2)).sqrt_().add_(update.epsilon);
  store(weights, load(weights)
                     .mul_(1 - update.rate * update.decay)
                     .sub_(after.mean() / spread, update.rate / bias(update.beta1)));
  const at::Tensor scales = peaks.empty() ? after.peaks() : load(peaks);
  store(moments.scales, scales);
  store(moments.mean, after.nearest_codes(MeanPlaces::index, scales));
  store(moments.square, after.nearest_codes(SquarePlaces::index, scales));
}

void TorchKernels::find_moment_peaks(Tensor peaks, CodedMoments moments, Tensor gradients,
                                     OptimizerStep update) {
  const NewMoments after{moments, gradients, update, [&](Tensor some) { return view(some); }};
  store(peaks, after.peaks());
}

void TorchKernels::keep_larger(Tensor out, Tensor in) { view(out).clamp_min_(view(in)); }

}  // namespace longtune
