#define HWY_TARGET_INCLUDE "backend/cpu/delta/rates.cpp"
#include "backend/cpu/each_target.h"

#include <array>

#include "backend/cpu/checks.h"
#include "backend/cpu/vector_kernels-inl.h"
#include "backend/cpu/vectors-inl.h"

// How strongly each token writes to each head's state, and how much of the state it lets decay.
HWY_BEFORE_NAMESPACE();
namespace longtune::cpu::HWY_NAMESPACE {
namespace {

// What a rate costs, relative to a value that is merely copied.
constexpr int64_t rate_cost = 8;

// log(1 + e^x) = max(x, 0) + log(1 + y) for y = e^-|x|, and log(1 + y) = 2 atanh(y / (2 + y)),
// whose series converges quickly and loses nothing of a small y.
HWY_INLINE Floats softplus(Floats x) {
  const Floats y = exponential(hn::Neg(hn::Abs(x)));
  const Floats z = y / (splat(2) + y);
  Floats series = splat(0);
#pragma GCC unroll 8
  for (int power = 15; power > 0; power -= 2)
    series = hn::MulAdd(series, z * z, splat(2.0 / power));
  return hn::MulAdd(series, z, hn::IfThenZeroElse(x < splat(0), x));
}

// A sum down the rows for each lane.
class LaneSums {
 public:
  HWY_INLINE void add(Floats terms) {
    std::array<float, lanes> values;
    store(values.data(), terms);
    for (int64_t lane = 0; lane < lanes; ++lane) sums_[lane] += values[lane];
  }

  void add_to(Tensor out, Span at) const {
    if (out.empty()) return;
    float* to = out.data<float>() + at.begin;
    for (int64_t i = 0; i < at.size(); ++i) to[i] = static_cast<float>(to[i] + sums_[i]);
  }

 private:
  std::array<double, lanes> sums_{};
};

void check(Tensor rates, Tensor x, DecayWeights weights) {
  ensure(wide(rates) && activations(x) && same_shape(rates, x) &&
             readable(weights.log_scale, weights.bias) &&
             same_shape(weights.log_scale, weights.bias) &&
             has_shape(x.first(1), weights.bias.rows(), 2 * weights.bias.columns()),
         "each head has two float32 rates, and two weights for its decay");
}

}  // namespace

void VectorKernels::delta_rates(Tensor rates, Tensor x, DecayWeights weights) {
  check(rates, x, weights);
  const int64_t heads = weights.bias.columns();
  workers_.for_each(x.rows(), rate_cost * x.columns(), [&](int64_t row) {
    const Row from{x, row};
    const Row to{rates, row};
    for (const Span at : Vectors{heads}) {
      const Floats scale = hn::Neg(exponential(Row{weights.log_scale, 0}.load(at)));
      const Floats a = from.load(at.shifted(heads)) + Row{weights.bias, 0}.load(at);
      to.store(at, sigmoid(from.load(at)));
      to.store(at.shifted(heads), scale * softplus(a));
    }
  });
}

// Threads share out the heads, so that the rows are added in order.
void VectorKernels::delta_rates_backward(Tensor d_x, DecayWeights d_weights, Tensor d_rates,
                                         Tensor x, DecayWeights weights) {
  check(d_rates, x, weights);
  ensure(activations(d_x) && same_shape(d_x, x), "the rates' input has a gradient of its shape");
  for (const Tensor sums : {d_weights.log_scale, d_weights.bias}) {
    ensure(sums.empty() || (wide(sums) && same_shape(sums, weights.bias)),
           "a decay's weights have float32 gradients");
  }
  const int64_t heads = weights.bias.columns();
  workers_.for_each(divide_up(heads, lanes), rate_cost * lanes * x.rows(), [&](int64_t strip) {
    const Span at = Span{0, heads}.part(strip, lanes);
    const Floats scale = hn::Neg(exponential(Row{weights.log_scale, 0}.load(at)));
    const Floats bias = Row{weights.bias, 0}.load(at);
    LaneSums d_log_scale;
    LaneSums d_bias;
    for (int64_t row = 0; row < x.rows(); ++row) {
      const Floats b = Row{x, row}.load(at);
      const Floats a = Row{x, row}.load(at.shifted(heads)) + bias;
      const Floats d_softplus = Row{d_rates, row}.load(at.shifted(heads)) * scale;
      const Floats d_a = d_softplus * sigmoid(a);
      Row{d_x, row}.store(at, Row{d_rates, row}.load(at) * sigmoid(b) * sigmoid(hn::Neg(b)));
      Row{d_x, row}.store(at.shifted(heads), d_a);
      d_log_scale.add(d_softplus * softplus(a));
      d_bias.add(d_a);
    }
    d_log_scale.add_to(d_weights.log_scale, at);
    d_bias.add_to(d_weights.bias, at);
  });
}

}  // namespace longtune::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
