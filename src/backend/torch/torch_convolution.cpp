#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>

#include "backend/torch/torch_kernels.h"

namespace longtune {
namespace {

// What a convolution reads for each token, with the oldest row first.
struct Windows {
  at::Tensor rows;       // [tokens, columns, taps]
  at::Tensor weight;     // [columns, taps]
  at::Tensor positions;  // [tokens, 1]

  int64_t taps() const { return weight.size(1); }

  // `values`, with zeros for the tokens at which this tap lies before the sample.
  at::Tensor reached(const at::Tensor& values, int64_t tap) const {
    return values.masked_fill(positions < taps() - 1 - tap, 0);
  }

  at::Tensor term(int64_t tap) const {
    return reached(rows.select(2, tap), tap).mul_(weight.select(1, tap));
  }

  // A tap at a time, so that no temporary is larger than the result.
  at::Tensor sums() const {
    at::Tensor total = term(0);
    for (int64_t tap = 1; tap < taps(); ++tap) total.add_(term(tap));
    return total;
  }
};

// Each window is a view of its token's row and of those before it.
at::Tensor sliding(const at::Tensor& history, const at::Tensor& x) {
  return at::cat({history, x}).unfold(0, history.size(0) + 1, 1);
}

}  // namespace

void TorchKernels::convolve(Tensor out, ConvolutionInputs in) {
  const Windows windows{sliding(load(in.history), load(in.x)), load(in.weight), load(in.positions)};
  store(out, at::silu(windows.sums()));
}

void TorchKernels::convolve_backward(Tensor d_x, Tensor d_history, Tensor d_weight, Tensor d_out,
                                     ConvolutionInputs in) {
  const Windows windows{sliding(load(in.history), load(in.x)), load(in.weight), load(in.positions)};
  const at::Tensor d_sums = at::silu_backward(load(d_out), windows.sums());
  const at::Tensor d_rows = d_sums.new_zeros({d_history.rows() + d_x.rows(), d_x.columns()});
  for (int64_t tap = 0; tap < windows.taps(); ++tap) {
    const at::Tensor d_term = windows.reached(d_sums, tap);
    d_rows.narrow(0, tap, d_x.rows()).addcmul_(d_term, windows.weight.select(1, tap));
    if (d_weight.empty()) continue;
    store(d_weight.slice_columns({tap, tap + 1}), d_term.mul_(windows.rows.select(2, tap)).sum(0),
          Write::add);
  }
  store(d_history, d_rows.slice(0, 0, d_history.rows()));
  store(d_x, d_rows.slice(0, d_history.rows()));
}

void TorchKernels::decode_convolution(Tensor out, ConvolutionInputs in, Tensor slots) {
  const at::Tensor used = load(slots).flatten();
  const at::Tensor rows = at::cat({view(in.history).index_select(0, used), load(in.x)}, 1);
  const Windows windows{rows.unflatten(1, {-1, in.x.columns()}).mT(), load(in.weight),
                        load(in.positions)};
  store(out, at::silu(windows.sums()));
  view(in.history).index_copy_(0, used, rows.slice(1, in.x.columns()));
}

}  // namespace longtune
