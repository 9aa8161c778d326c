#define HWY_TARGET_INCLUDE "backend/cpu/delta/convolution.cpp"
#include "backend/cpu/each_target.h"

#include <algorithm>
#include <array>
#include <utility>

#include "backend/cpu/blocks-inl.h"
#include "backend/cpu/checks.h"
#include "backend/cpu/delta/matrices-inl.h"
#include "backend/cpu/vector_kernels-inl.h"

// The causal convolution before a delta rule. A task takes a strip of columns down all the rows,
// a block of a few rows at a time. Each vector of columns goes down the block in several short
// loops. The processor overlaps their turns, whereas in one long loop it waits for each sigmoid.
HWY_BEFORE_NAMESPACE();
namespace longtune::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t widest_strip = 1024;
constexpr int64_t block_rows = 8;

// A tensor, read and written a vector of columns and a block of rows at a time. The next block's
// vectors are fetched meanwhile.
class Blocks {
 public:
  explicit Blocks(const Tensor& tensor) : tensor_(tensor) {}

  HWY_INLINE void load(Floats* values, Span rows, Span at) const {
    for_each_row(rows, at, [&](int64_t i, Row row, Span own) { values[i] = row.load(own); });
  }
  HWY_INLINE void store(const Floats* values, Span rows, Span at) const {
    for_each_row(rows, at, [&](int64_t i, Row row, Span own) { row.store(own, values[i]); });
  }

 private:
  // The usual cases get loops of their own, which ask nothing about the type or the width.
  template <typename Body>
  HWY_INLINE void for_each_row(Span rows, Span at, const Body& body) const {
    const int64_t stride = tensor_.stride();
    const auto loop = [&](DType dtype, int64_t width) __attribute__((always_inline)) {
      const int64_t row_bytes = stride * size_of(dtype);
      const int64_t ahead = rows.end + block_rows <= tensor_.rows() ? block_rows * row_bytes : 0;
      const auto* first = tensor_.data<std::byte>() + at.begin * size_of(dtype);
      for (int64_t i = 0; i < rows.size(); ++i) {
        const std::byte* own = first + (rows.begin + i) * row_bytes;
        __builtin_prefetch(own + ahead, 0, 2);
        body(i, Row{Tensor::on_host(own, dtype, 1, width), 0}, Span{0, width});
      }
    };
    if (at.size() < lanes) return loop(tensor_.dtype(), at.size());
    if (wide(tensor_)) return loop(DType::float32, lanes);
    loop(DType::bfloat16, lanes);
  }

  Tensor tensor_;
};

// A vector of columns for each tap. Number `back` is about the token that lies so far back. They
// wait between blocks in a float32 tensor with a row for each.
template <int64_t count>
struct Taps {
  HWY_INLINE Taps(const Tensor& kept, Span at) : first(kept.data<float>() + at.begin) {
#pragma GCC unroll 8
    for (int64_t back = 0; back < count; ++back) of[back] = load(first + back * stride);
  }

  HWY_INLINE void keep() const {
#pragma GCC unroll 8
    for (int64_t back = 0; back < count; ++back) store(first + back * stride, of[back]);
  }

  // Moves on by a token.
  HWY_INLINE void push(Floats latest) {
#pragma GCC unroll 8
    for (int64_t back = count - 1; back > 0; --back) of[back] = of[back - 1];
    of[0] = latest;
  }

  static Tensor zeros(ThreadBuffers& scratch) {
    const Tensor kept = scratch.take(count, stride);
    clear(kept);
    return kept;
  }

  // A cache line more than a strip, so that the rows fall into different sets of the cache.
  static constexpr int64_t stride = widest_strip + 16;

  float* first;
  Registers<count> of;
};

// The gradients of the taps, between blocks. Every few blocks, the weights' move on to float64.
struct TapGradients {
  Tensor inputs;
  Tensor weights;
};

// A strip's weights, and its latest inputs. It has room for `count` taps.
template <int64_t count>
class Window {
 public:
  Window(ThreadBuffers& scratch, const ConvolutionInputs& in, Span strip)
      : x_(in.x.slice_columns(strip)),
        positions_(in.positions),
        taps_(in.weight.columns()),
        weights_(Taps<count>::zeros(scratch)),
        inputs_(Taps<count>::zeros(scratch)) {
    const Tensor stored = in.weight.slice(strip).flat();
    const auto* values = stage(scratch.take(1, stored.size()), stored).data<float>();
    for (int64_t back = 0; back < taps_; ++back) {
      auto* weights = weights_.row<float>(back);
      for (int64_t column = 0; column < strip.size(); ++column) {
        weights[column] = values[(column + 1) * taps_ - 1 - back];
      }
    }
  }

  // `history` is the strip's part of one.
  void read_history(Tensor history) const {
    for (int64_t row = 0; row < taps_ - 1; ++row) copy(input(row), history.slice({row, row + 1}));
  }
  void write_history(Tensor history) const {
    for (int64_t row = 0; row < taps_ - 1; ++row) copy(history.slice({row, row + 1}), input(row));
  }

  void convolve(Tensor out, Span tokens) const {
    for (const Span block : Parts{tokens, block_rows}) {
      const Reach reach = reach_of(block);
      for (const Span at : Vectors{x_.columns()}) {
        Registers<block_rows> values;
        Blocks{x_}.load(values, block, at);
        find_sums(values, values, reach, block, at).keep();
        for (int64_t i = 0; i < block.size(); ++i) values[i] = values[i] * sigmoid(values[i]);
        Blocks{out}.store(values, block, at);
      }
    }
  }

  void convolve_backward(Tensor d_x, Tensor d_history, Tensor d_weight, Tensor d_out,
                         ThreadBuffers scratch) const {
    const TapGradients kept{Taps<count>::zeros(scratch), Taps<count>::zeros(scratch)};
    const Tensor totals = scratch.take(taps_, x_.columns(), DType::float64);
    std::fill_n(totals.data<double>(), totals.size(), 0.0);
    for (const Span tokens : Parts{{0, x_.rows()}, short_sum}) {
      for (const Span block : Parts{tokens, block_rows}) {
        block_backward(d_x, d_history, d_out, kept, block);
      }
      for (int64_t back = 0; back < taps_; ++back) {
        move_sums(totals.row<double>(back), kept.weights.row<float>(back), x_.columns());
      }
    }
    for (int64_t back = 0; back < count - 1; ++back) {
      for (const Span at : Vectors{x_.columns()}) {
        const Floats left = Row{kept.inputs, back}.load(at);
        write_d_inputs(d_x, d_history, &left, Span{-1, 0}.shifted(x_.rows() - back), at);
      }
    }
    for (int64_t column = 0; column < d_weight.rows(); ++column) {
      for (int64_t back = 0; back < taps_; ++back) {
        float& sum = d_weight.row<float>(column)[taps_ - 1 - back];
        sum = static_cast<float>(sum + totals.row<double>(back)[column]);
      }
    }
  }

 private:
  // How far back each token of a block sees, within its sample.
  using Reach = std::array<int64_t, block_rows>;

  Reach reach_of(Span block) const {
    Reach reach{};
    for (int64_t i = 0; i < block.size(); ++i) {
      reach[i] = std::min<int64_t>(taps_ - 1, index_at(positions_, block.begin + i));
    }
    return reach;
  }

  // Where a history's row is kept.
  Tensor input(int64_t row) const {
    return inputs_.slice({taps_ - 2 - row, taps_ - 1 - row}).slice_columns({0, x_.columns()});
  }

  // A block's sums from its inputs, which they may replace. Returns the inputs at its end.
  HWY_INLINE Taps<count> find_sums(Floats* sums, const Floats* x, const Reach& reach, Span block,
                                   Span at) const {
    const Taps<count> weights{weights_, at};
    Taps<count> inputs{inputs_, at};
    for (int64_t i = 0; i < block.size(); ++i) {
      inputs.push(x[i]);
      Floats total = weights.of[0] * inputs.of[0];
#pragma GCC unroll 8
      for (int64_t back = 1; back < count; ++back) {
        if (HWY_UNLIKELY(back > reach[i])) break;
        total = hn::MulAdd(weights.of[back], inputs.of[back], total);
      }
      sums[i] = total;
    }
    return inputs;
  }

  // The sums' gradients in `values` become those of the inputs that leave the window, which are
  // complete. It moves the inputs on to the block's end.
  HWY_INLINE void sums_backward(Floats* values, const Floats* x, const Reach& reach, Span block,
                                Span at, const TapGradients& kept) const {
    const Taps<count> weights{weights_, at};
    Taps<count> inputs{inputs_, at};
    Taps<count> d_inputs{kept.inputs, at};
    Taps<count> d_weights{kept.weights, at};
    for (int64_t i = 0; i < block.size(); ++i) {
      inputs.push(x[i]);
      d_inputs.push(splat(0));
#pragma GCC unroll 8
      for (int64_t back = 0; back < count; ++back) {
        if (HWY_UNLIKELY(back > reach[i])) break;
        d_inputs.of[back] = hn::MulAdd(values[i], weights.of[back], d_inputs.of[back]);
        d_weights.of[back] = hn::MulAdd(values[i], inputs.of[back], d_weights.of[back]);
      }
      values[i] = d_inputs.of[count - 1];
    }
    inputs.keep();
    d_inputs.keep();
    d_weights.keep();
  }

  void block_backward(Tensor d_x, Tensor d_history, Tensor d_out, const TapGradients& kept,
                      Span block) const {
    const Reach reach = reach_of(block);
    for (const Span at : Vectors{x_.columns()}) {
      Registers<block_rows> x;
      Registers<block_rows> sums;
      Registers<block_rows> values;
      Blocks{x_}.load(x, block, at);
      Blocks{d_out}.load(values, block, at);
      find_sums(sums, x, reach, block, at);
      for (int64_t i = 0; i < block.size(); ++i) {
        const Floats opening = sigmoid(sums[i]);
        values[i] = values[i] * opening * hn::MulAdd(sums[i], splat(1) - opening, splat(1));
      }
      sums_backward(values, x, reach, block, at, kept);
      write_d_inputs(d_x, d_history, values, block.shifted(1 - count), at);
    }
  }

  // Tokens before the first are those of the history, as far as it goes.
  static HWY_INLINE void write_d_inputs(const Tensor& d_x, const Tensor& d_history,
                                        const Floats* values, Span tokens, Span at) {
    for (; tokens.begin < 0 && !tokens.empty(); ++tokens.begin, ++values) {
      const int64_t row = d_history.rows() + tokens.begin;
      if (row >= 0) Row{d_history, row}.store(at, *values);
    }
    Blocks{d_x}.store(values, tokens, at);
  }

  static void move_sums(double* totals, float* recent, int64_t columns) {
    for (int64_t i = 0; i < columns; ++i) totals[i] += std::exchange(recent[i], 0.0F);
  }

  Tensor x_;
  Tensor positions_;
  int64_t taps_;
  Tensor weights_;
  Tensor inputs_;
};

// `out` is an output or its gradient.
void check(Tensor out, const ConvolutionInputs& in) {
  ensure(activations(out, in.x) && same_shape(out, in.x) && wide(in.history) &&
             is_column(in.positions, DType::int32, out.rows()),
         "each convolved row has an input and a position, and the history is float32");
  ensure(readable(in.weight) && in.weight.contiguous() && in.weight.rows() == out.columns() &&
             in.weight.columns() >= 2 && in.weight.columns() <= ConvolutionInputs::most_taps,
         "each convolved column has a few taps");
}

bool is_history(Tensor history, const ConvolutionInputs& in) {
  return wide(history) && has_shape(history, in.weight.columns() - 1, in.x.columns());
}

// Calls body(strip, window, scratch) for strips that cover the columns. No column's result depends
// on its strip.
template <typename Body>
void for_each_strip(Workers& workers, const ConvolutionInputs& in, const Body& body) {
  constexpr int64_t usual_taps = 4;
  constexpr int64_t narrowest_strip = 64;
  constexpr int64_t value_cost = 32;  // in multiply-adds
  const Span columns{0, in.x.columns()};
  const int64_t threads = workers.threads_for(value_cost * in.x.size());
  const int64_t strips = round_up(divide_up(columns.size(), widest_strip), threads);
  const int64_t width = round_up(divide_up(columns.size(), strips), narrowest_strip);
  const auto run = [&](int64_t task, ThreadBuffers scratch) {
    const Span strip = columns.part(task, width);
    if (in.weight.columns() <= usual_taps) {
      const Window<usual_taps> window{scratch, in, strip};
      body(strip, window, scratch);
    } else {
      const Window<ConvolutionInputs::most_taps> window{scratch, in, strip};
      body(strip, window, scratch);
    }
  };
  workers.for_each_task(divide_up(columns.size(), width), threads, run);
}

}  // namespace

void VectorKernels::convolve(Tensor out, ConvolutionInputs in) {
  check(out, in);
  ensure(is_history(in.history, in), "a history has the rows that the taps reach");
  for_each_strip(workers_, in, [&](Span strip, const auto& window, ThreadBuffers /*scratch*/) {
    window.read_history(in.history.slice_columns(strip));
    window.convolve(out.slice_columns(strip), {0, out.rows()});
  });
}

void VectorKernels::convolve_backward(Tensor d_x, Tensor d_history, Tensor d_weight, Tensor d_out,
                                      ConvolutionInputs in) {
  check(d_out, in);
  ensure(is_history(in.history, in) && is_history(d_history, in) && activations(d_x) &&
             same_shape(d_x, in.x) &&
             (d_weight.empty() || (wide(d_weight) && same_shape(d_weight, in.weight))),
         "a convolution's inputs have gradients of their shapes");
  for_each_strip(workers_, in, [&](Span strip, const auto& window, ThreadBuffers scratch) {
    window.read_history(in.history.slice_columns(strip));
    window.convolve_backward(d_x.slice_columns(strip), d_history.slice_columns(strip),
                             d_weight.empty() ? d_weight : d_weight.slice(strip),
                             d_out.slice_columns(strip), scratch);
  });
}

void VectorKernels::decode_convolution(Tensor out, ConvolutionInputs in, Tensor slots) {
  check(out, in);
  const int64_t remembered = in.weight.columns() - 1;
  ensure(in.history.columns() == remembered * out.columns() &&
             are_indices(slots, out.rows(), in.history.rows()),
         "each decoded token has a slot with a whole history");
  for_each_strip(workers_, in, [&](Span strip, const auto& window, ThreadBuffers /*scratch*/) {
    for (int64_t token = 0; token < out.rows(); ++token) {
      const Tensor slot = in.history.slice(Span{0, 1}.shifted(index_at(slots, token)));
      const Tensor history = slot.reshaped(remembered, out.columns()).slice_columns(strip);
      window.read_history(history);
      window.convolve(out.slice_columns(strip), {token, token + 1});
      window.write_history(history);
    }
  });
}

}  // namespace longtune::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
