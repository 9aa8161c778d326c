// The values of one packed sample must not change one bit of another's results.

#include <algorithm>
#include <map>

#include "kernels/kernel_test.h"
#include "stand_in/stand_in.h"

namespace longtune {
namespace {

// One run of the convolution and the delta rule, on a tile that begins inside a sample.
class PackedRun {
 public:
  static constexpr std::array<Span, 5> samples{
      {{0, 20}, {20, 22}, {22, 64}, {64, 140}, {140, 150}}};

  // The sample with the rows `changed` gets other and larger values.
  PackedRun(Backend& backend, DType type, Span changed)
      : trial_(backend, Trial::Form::contiguous), type_(type), changed_(changed) {
    convolve();
    follow_the_rule();
    results_ = trial_.results();
  }

  // All that belongs to the sample with these rows, among the inputs and the results.
  std::vector<double> values_of(Span sample) const {
    std::vector<double> values;
    for (const Trial::Result& result : results_) {
      const auto [rows, columns] = result.shape;
      if (rows != tokens) continue;
      values.insert(values.end(), result.values.begin() + sample.begin * columns,
                    result.values.begin() + sample.end * columns);
    }
    for (const auto& [index, owner] : owners_) {
      if (owner == sample) std::ranges::copy(results_[index].values, std::back_inserter(values));
    }
    return values;
  }

 private:
  static constexpr DeltaHeads heads{1, 2, 16, 24};
  static constexpr int64_t tokens = samples.back().end;
  // What lies before the tile belongs to its first sample, and what lies after it to its last.
  static constexpr Span before = samples.front();
  static constexpr Span after = samples.back();

  Tensor rows(DType type, int64_t columns, const Values& largest) {
    const std::array shares{trial_.random(0, 0.5), trial_.random(0.5, 1)};
    return trial_.input(type, {tokens, columns}, [&](int64_t row, int64_t column) {
      return largest(row, column) * shares.at(changed_.holds({row, row + 1}) ? 1 : 0)(row, column);
    });
  }

  // No head is longer than 1.
  Tensor rows(int64_t columns) { return rows(type_, columns, trial_.random(-0.25, 0.25)); }

  Tensor result(int64_t columns) { return trial_.output(type_, {tokens, columns}, formula); }

  // It belongs to one sample on entry, and maybe to another on return.
  Tensor edge(Extent shape, Span on_entry, Span on_return) {
    owners_[trial_.tensor_count()] = on_return;
    const Values values = trial_.random(-1, on_entry == changed_ ? 9 : 1);
    return trial_.updated(wide, {1, shape.rows * shape.columns}, formula, values)
        .reshaped(shape.rows, shape.columns);
  }

  Tensor positions() {
    return trial_.indices(tokens, [](int64_t row) {
      const Span own = *std::ranges::upper_bound(samples, row, {}, &Span::end);
      return own == before ? row + 9 : row - own.begin;
    });
  }

  void convolve() {
    constexpr int64_t taps = 4;
    constexpr int64_t columns = 40;
    const ConvolutionInputs in{rows(columns), edge({taps - 1, columns}, before, before),
                               trial_.input(type_, {columns, taps}), positions()};
    trial_.kernels().convolve(result(columns), in);
    const Tensor d_history = edge({taps - 1, columns}, before, before);
    const Tensor d_out = rows(columns);
    trial_.kernels().convolve_backward(result(columns), d_history, {}, d_out, in);
  }

  void follow_the_rule() {
    constexpr std::array largest_rates{1.0, 1.0, -0.01, -30.0};
    const auto rate = [&](int64_t /*row*/, int64_t column) { return largest_rates.at(column); };
    DeltaInputs in{{rows(heads.key_width()), rows(heads.key_width()), rows(heads.value_width()),
                    rows(wide, 2 * heads.value_heads, rate)},
                   heads,
                   positions()};
    const auto with_scratch = [&](Direction direction) {
      in.scratch = trial_.scratch(trial_.traits().delta_scratch_values(heads, tokens, direction));
      return in;
    };
    const Extent of_state{heads.state_rows(), heads.value_dim};
    Kernels& kernels = trial_.kernels();
    const Tensor out = result(heads.value_width());
    const Tensor carried = edge(of_state, before, after);
    kernels.delta_rule(out, carried, with_scratch(Direction::forward));
    const StateMap map{edge({heads.state_rows(), heads.key_dim}, after, after),
                       edge(of_state, after, after)};
    kernels.delta_rule_map(map, in);
    const DeltaTokens gradients{result(heads.key_width()), result(heads.key_width()),
                                result(heads.value_width()),
                                trial_.output(wide, {tokens, 2 * heads.value_heads}, formula)};
    const Tensor d_out = rows(heads.value_width());
    const Tensor d_state = edge(of_state, after, before);
    const Tensor state = edge(of_state, before, before);
    kernels.delta_rule_backward(gradients, d_state, d_out, state,
                                with_scratch(Direction::backward));
    kernels.delta_state_backward(edge(of_state, after, before), d_out, in);
  }

  Trial trial_;
  DType type_;
  Span changed_;
  std::map<size_t, Span> owners_;  // of the tensors that have no row for each token
  Results results_;
};

void expect_samples_apart(Backend& backend, DType type) {
  const Memory workspace = lend_workspace(backend);
  const PackedRun usual{backend, type, {}};
  for (const Span changed : PackedRun::samples) {
    const PackedRun other{backend, type, changed};
    for (const Span sample : PackedRun::samples) {
      EXPECT_EQ(other.values_of(sample) == usual.values_of(sample), sample != changed)
          << "the sample at " << sample.begin << ", after a change to that at " << changed.begin;
    }
  }
}

TEST_P(Kernel, PackedSamplesStayApartInADeltaRule) {
  for (const DType type : activation_types) expect_samples_apart(*GetParam().make(), type);
}

TEST(SlowPackedSamples, StayApartInAGpusDeltaRule) {
  for (const DType type : activation_types) {
    stand_in::reset();
    expect_samples_apart(*stand_in::make_backend(), type);
    EXPECT_EQ(stand_in::readings().violations, std::vector<std::string>{});
  }
}

}  // namespace
}  // namespace longtune
