#define HWY_TARGET_INCLUDE "backend/cpu/elementwise.cpp"
#include "backend/cpu/each_target.h"

#include <cmath>

#include "backend/cpu/checks.h"
#include "backend/cpu/vector_kernels-inl.h"
#include "backend/cpu/vectors-inl.h"

// The kernels in which no value depends on a sum along its row or column.
HWY_BEFORE_NAMESPACE();
namespace longtune::cpu::HWY_NAMESPACE {
namespace {

void write_row(Row to, Row from, Span columns, Write write) {
  for (const Span at : Vectors{columns}) to.store(at, from.load(at), write);
}

void write_all(Workers& workers, Tensor out, Tensor in, Write write) {
  ensure(activations(out) && readable(in), "convert and add get floating-point types");
  ensure(same_shape(out, in), "convert and add get equal shapes");
  workers.for_each_piece(out, [&](int64_t row, Span columns) {
    write_row({out, row}, {in, row}, columns, write);
  });
}

// A gate's function of x is x * opening, and its derivative opening * (1 + x * bend).
struct Gating {
  Floats opening;
  Floats bend;
};

HWY_INLINE Gating gating_of(Floats x, Floats linear, Floats cubic) {
  const Floats cubic_part = cubic * hn::Min(x * x, splat(Gate::largest_square));
  const Floats opening = sigmoid(x * (linear + cubic_part));
  return {opening, (splat(1) - opening) * hn::MulAdd(splat(3), cubic_part, linear)};
}

// Unlike Min and Max, these keep NaN.
HWY_INLINE Floats at_most(Floats x, Floats limit) { return hn::IfThenElse(x > limit, limit, x); }
HWY_INLINE Floats clamped(Floats x, Floats limit) {
  return hn::CopySign(at_most(hn::Abs(x), limit), x);
}

// Dropout::keeps, for the columns from `first` on.
HWY_INLINE hn::Mask<FloatTag> keeps(Words threshold, uint32_t token_key, int64_t first) {
  const Words columns = hn::Iota(word_tag, 0) + splat_word(static_cast<uint32_t>(first));
  Words bits = splat_word(token_key) + columns * splat_word(Dropout::column_step);
  bits = (bits ^ hn::ShiftRight<16>(bits)) * splat_word(Dropout::first_multiplier);
  bits = (bits ^ hn::ShiftRight<15>(bits)) * splat_word(Dropout::second_multiplier);
  return hn::RebindMask(float_tag, hn::Not((bits ^ hn::ShiftRight<16>(bits)) < threshold));
}

// Moves a running mean towards `sample`, and returns it.
HWY_INLINE Floats advance(Row means, Span at, Floats sample, double beta) {
  const Floats mean = hn::MulAdd(splat(beta), means.load(at), splat(1 - beta) * sample);
  means.store(at, mean);
  return mean;
}

void step_adamw(Row weights, Row means, Row squares, Row gradients, Span columns,
                OptimizerStep update) {
  const auto step = static_cast<double>(update.step);
  const Floats rate = splat(update.rate / (1 - std::pow(update.beta1, step)));
  const Floats correction = splat(1 / std::sqrt(1 - std::pow(update.beta2, step)));
  const Floats kept = splat(1 - update.rate * update.decay);
  for (const Span at : Vectors{columns}) {
    const Floats gradient = gradients.load(at) * splat(update.gradient_scale);
    const Floats mean = advance(means, at, gradient, update.beta1);
    const Floats square = advance(squares, at, gradient * gradient, update.beta2);
    const Floats spread = hn::MulAdd(hn::Sqrt(square), correction, splat(update.epsilon));
    weights.store(at, hn::NegMulAdd(rate, mean / spread, weights.load(at) * kept));
  }
}

void step_rmsprop_or_sgd(Row weights, Row squares, Row gradients, Span columns,
                         OptimizerStep update) {
  for (const Span at : Vectors{columns}) {
    const Floats weight = weights.load(at);
    Floats gradient = gradients.load(at) * splat(update.gradient_scale);
    if (update.decay != 0) gradient = hn::MulAdd(splat(update.decay), weight, gradient);
    if (update.kind == OptimizerKind::rmsprop) {
      const Floats square = advance(squares, at, gradient * gradient, update.beta2);
      gradient = gradient / (hn::Sqrt(square) + splat(update.epsilon));
    }
    weights.store(at, hn::NegMulAdd(splat(update.rate), gradient, weight));
  }
}

}  // namespace

void VectorKernels::fill(Tensor out, double value) {
  ensure(activations(out), "fill writes float32 or bfloat16");
  workers_.for_each_piece(out, [&](int64_t row, Span columns) {
    const Row to{out, row};
    for (const Span at : Vectors{columns}) to.store(at, splat(value));
  });
}

void VectorKernels::convert(Tensor out, Tensor in) { write_all(workers_, out, in, Write::assign); }

void VectorKernels::convert_runs(Tensor out, Span to, Tensor in, Span from, int64_t runs) {
  ensure(activations(out) && readable(in), "convert_runs gets floating-point types");
  const Span out_run{0, out.columns() / runs};
  const Span in_run{0, in.columns() / runs};
  ensure(out.rows() == in.rows() && out.columns() % runs == 0 && in.columns() % runs == 0 &&
             to.size() == from.size() && out_run.holds(to) && in_run.holds(from),
         "convert_runs gets equally many columns of each run");
  workers_.for_each(out.rows(), runs * to.size(), [&](int64_t row) {
    const Row target{out, row};
    const Row source{in, row};
    for (int64_t run = 0; run < runs; ++run) {
      for (const Span at : Vectors{to.size()}) {
        target.store(at.shifted(run * out_run.size() + to.begin),
                     source.load(at.shifted(run * in_run.size() + from.begin)));
      }
    }
  });
}

void VectorKernels::add(Tensor out, Tensor in) { write_all(workers_, out, in, Write::add); }

void VectorKernels::scale(Tensor out, Tensor in, double factor) {
  ensure(activations(out, in) && same_shape(out, in), "scale gets activations of one shape");
  workers_.for_each_piece(out, [&](int64_t row, Span columns) {
    const Row to{out, row};
    const Row from{in, row};
    for (const Span at : Vectors{columns}) to.store(at, from.load(at) * splat(factor));
  });
}

void VectorKernels::add_bias(Tensor out, Tensor bias) {
  ensure(activations(out) && readable(bias), "add_bias gets floating-point types");
  ensure(has_shape(bias, 1, out.columns()), "a bias has a value for each column");
  workers_.for_each_piece(out, [&](int64_t row, Span columns) {
    write_row({out, row}, {bias, 0}, columns, Write::add);
  });
}

void VectorKernels::scale_rows(Tensor out, Tensor factors) {
  ensure(activations(out) && is_column(factors, DType::float32, out.rows()),
         "each scaled row has a float32 factor");
  workers_.for_each_piece(out, [&](int64_t row, Span columns) {
    const Row values{out, row};
    const Floats factor = splat(*factors.row<float>(row));
    for (const Span at : Vectors{columns}) values.store(at, factor * values.load(at));
  });
}

void VectorKernels::gather_rows(Tensor out, Tensor table, Tensor indices) {
  ensure(activations(out) && readable(table), "gather_rows gets floating-point types");
  ensure(out.columns() == table.columns(), "gathered rows are as wide as their table");
  ensure(are_indices(indices, out.rows(), table.rows()), "gathered rows are in their table");
  workers_.for_each_piece(out, [&](int64_t row, Span columns) {
    write_row({out, row}, {table, index_at(indices, row)}, columns, Write::assign);
  });
}

// Threads share out the columns, so that repeated indices are added in order.
void VectorKernels::scatter_add_rows(Tensor table, Tensor in, Tensor indices, int32_t skipped) {
  ensure(activations(table, in), "scatter_add_rows gets float32 or bfloat16");
  ensure(in.columns() == table.columns(), "scattered rows are as wide as their table");
  ensure(are_indices(indices, in.rows(), table.rows(), {&skipped, 1}),
         "scattered rows are in their table");
  constexpr int64_t width = 128;
  workers_.for_each(divide_up(in.columns(), width), in.rows() * width, [&](int64_t strip) {
    const Span columns = Span{0, in.columns()}.part(strip, width);
    for (int64_t row = 0; row < in.rows(); ++row) {
      const int32_t index = index_at(indices, row);
      if (index != skipped) write_row({table, index}, {in, row}, columns, Write::add);
    }
  });
}

void VectorKernels::scatter_rows(Tensor table, Tensor in, Tensor indices) {
  ensure(activations(table, in), "scatter_rows gets float32 or bfloat16");
  ensure(in.columns() == table.columns(), "scattered rows are as wide as their table");
  ensure(are_indices(indices, in.rows(), table.rows()), "scattered rows are in their table");
  workers_.for_each_piece(in, [&](int64_t row, Span columns) {
    write_row({table, index_at(indices, row)}, {in, row}, columns, Write::assign);
  });
}

void VectorKernels::rotary_table(Tensor table, Tensor positions, Tensor lengths,
                                 RotaryAngles angles) {
  const Tensor frequencies = angles.frequencies;
  const int64_t half = frequencies.columns();
  ensure(wide(table) && frequencies.dtype() == DType::float64, "rotary angles are precise");
  ensure(is_column(positions, DType::int32, table.rows()) && table.columns() == 2 * half,
         "a rotary table has a row for each position and two columns for each frequency");
  const bool chooses = frequencies.rows() == 2;
  ensure(angles.original_positions > 0 &&
             (chooses ? is_column(lengths, DType::int32, table.rows()) : frequencies.rows() == 1),
         "the lengths of samples choose between two rows of frequencies");
  constexpr int64_t values_per_angle = 64;  // what a float64 sine and cosine cost
  workers_.for_each(table.rows(), half * values_per_angle, [&](int64_t row) {
    auto* out = table.row<float>(row);
    const int32_t position = index_at(positions, row);
    const bool is_long = chooses && index_at(lengths, row) > angles.original_positions;
    const auto* chosen = frequencies.row<double>(is_long ? 1 : 0);
    const int64_t laps = position / angles.original_positions;
    const double scale = angles.scale * (1 + angles.growth * std::log1p(laps));
    for (int64_t i = 0; i < half; ++i) {
      const double angle = position * chosen[i];
      out[i] = static_cast<float>(scale * std::cos(angle));
      out[half + i] = static_cast<float>(scale * std::sin(angle));
    }
  });
}

void VectorKernels::rotate(Tensor out, Tensor x, Tensor table, int64_t head_dim,
                           Direction direction) {
  const int64_t half = table.columns() / 2;
  ensure(activations(out, x) && wide(table), "rotate gets activations and a float32 table");
  ensure(half > 0 && has_shape(table, x.rows(), 2 * half) && 2 * half <= head_dim &&
             x.columns() % head_dim == 0 && same_shape(out, x),
         "rotate turns an even number of the columns of whole heads");
  workers_.for_each_row(x, [&](int64_t row) {
    const Row to{out, row};
    const Row from{x, row};
    const Row turns{table, row};
    const Floats sign = splat(direction == Direction::forward ? 1 : -1);
    for (int64_t head = 0; head < x.columns(); head += head_dim) {
      for (const Span at : Vectors{half}) {
        const Floats cosine = turns.load(at);
        const Floats sine = turns.load(at.shifted(half)) * sign;
        const Floats u = from.load(at.shifted(head));
        const Floats v = from.load(at.shifted(head + half));
        to.store(at.shifted(head), hn::NegMulAdd(v, sine, u * cosine));
        to.store(at.shifted(head + half), hn::MulAdd(u, sine, v * cosine));
      }
      write_row(to, from, Span{2 * half, head_dim}.shifted(head), Write::assign);
    }
  });
}

void VectorKernels::gated_activation(Tensor out, Tensor gate_up, Gate gate) {
  const int64_t width = out.columns();
  ensure(activations(out, gate_up), "gated_activation gets float32 or bfloat16");
  ensure(has_shape(gate_up, out.rows(), 2 * width), "gated_activation halves its input's width");
  workers_.for_each_piece(out, [&](int64_t row, Span columns) {
    const Row to{out, row};
    const Row from{gate_up, row};
    const Floats linear = splat(gate.linear);
    const Floats cubic = splat(gate.cubic);
    const Floats limit = splat(gate.limit);
    const Floats offset = splat(gate.up_offset);
    for (const Span at : Vectors{columns}) {
      const Floats x = at_most(from.load(at), limit);
      const Floats up = clamped(from.load(at.shifted(width)), limit) + offset;
      to.store(at, x * gating_of(x, linear, cubic).opening * up);
    }
  });
}

void VectorKernels::gated_activation_backward(Tensor d_gate_up, Tensor d_out, Tensor gate_up,
                                              Gate gate) {
  const int64_t width = d_out.columns();
  ensure(activations(d_gate_up, d_out, gate_up),
         "gated_activation_backward gets float32 or bfloat16");
  ensure(has_shape(gate_up, d_out.rows(), 2 * width) && same_shape(d_gate_up, gate_up),
         "gated_activation_backward's shapes agree");
  workers_.for_each_piece(d_out, [&](int64_t row, Span columns) {
    const Row to{d_gate_up, row};
    const Row from{gate_up, row};
    const Floats linear = splat(gate.linear);
    const Floats cubic = splat(gate.cubic);
    const Floats limit = splat(gate.limit);
    const Floats offset = splat(gate.up_offset);
    const Row gradients{d_out, row};
    for (const Span at : Vectors{columns}) {
      const Floats given_x = from.load(at);
      const Floats given_up = from.load(at.shifted(width));
      const Floats x = at_most(given_x, limit);
      const Floats up = clamped(given_up, limit) + offset;
      const auto [opening, bend] = gating_of(x, linear, cubic);
      const Floats passed = gradients.load(at) * opening;
      const Floats d_x = passed * up * hn::MulAdd(x, bend, splat(1));
      to.store(at, hn::IfThenZeroElse(given_x > limit, d_x));
      to.store(at.shifted(width), hn::IfThenZeroElse(hn::Abs(given_up) > limit, passed * x));
    }
  });
}

void VectorKernels::soft_cap(Tensor values, double cap) {
  ensure(wide(values) && cap > 0, "soft_cap gets float32 and a positive cap");
  workers_.for_each_piece(values, [&](int64_t row, Span columns) {
    const Row own{values, row};
    const SoftCap capped{cap};
    for (const Span at : Vectors{columns}) own.store(at, capped(own.load(at)));
  });
}

void VectorKernels::dropout(Tensor out, Tensor in, Tensor samples, Tensor positions,
                            Dropout dropout, Write write) {
  ensure(activations(out, in), "dropout gets float32 or bfloat16");
  ensure(same_shape(out, in) && is_column(samples, DType::int32, in.rows()) &&
             is_column(positions, DType::int32, in.rows()),
         "dropout gets a sample and a position for each row");
  ensure(dropout.probability >= 0 && dropout.probability < 1, "dropout keeps some values");
  workers_.for_each_piece(out, [&](int64_t row, Span columns) {
    const Row to{out, row};
    const Row from{in, row};
    const uint32_t token_key = dropout.token_key(static_cast<uint32_t>(index_at(samples, row)),
                                                 static_cast<uint32_t>(index_at(positions, row)));
    const Words threshold = splat_word(dropout.threshold());
    const Floats gain = splat(1 / (1 - dropout.probability));
    for (const Span at : Vectors{columns}) {
      // A product, so that a dropped NaN stays NaN.
      const Floats factor = hn::IfThenElseZero(keeps(threshold, token_key, at.begin), gain);
      to.store(at, from.load(at) * factor, write);
    }
  });
}

void VectorKernels::optimize(Tensor weights, Moments moments, Tensor gradients,
                             OptimizerStep update) {
  const auto fits = [&](Tensor tensor) {
    return wide(tensor) && tensor.contiguous() && same_shape(tensor, weights);
  };
  ensure(fits(weights) && fits(gradients) &&
             (update.kind == OptimizerKind::sgd || fits(moments.square)) &&
             (update.kind != OptimizerKind::adamw || fits(moments.mean)),
         "an optimizer's tensors are float32, contiguous and of one shape");
  // All being contiguous, their first rows run on to their ends.
  workers_.for_each_piece(weights.reshaped(1, weights.size()), [&](int64_t /*row*/, Span columns) {
    if (update.kind == OptimizerKind::adamw) {
      step_adamw({weights, 0}, {moments.mean, 0}, {moments.square, 0}, {gradients, 0}, columns,
                 update);
    } else {
      step_rmsprop_or_sgd({weights, 0}, {moments.square, 0}, {gradients, 0}, columns, update);
    }
  });
}

}  // namespace longtune::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
