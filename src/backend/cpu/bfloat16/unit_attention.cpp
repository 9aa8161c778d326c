#define HWY_TARGET_INCLUDE "backend/cpu/bfloat16/unit_attention.cpp"
#include "backend/cpu/each_target.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numbers>
#include <span>

#include "backend/cpu/attention_tasks.h"
#include "backend/cpu/bfloat16/pairs-inl.h"
#include "backend/cpu/bfloat16/unit_kernels-inl.h"
#include "backend/cpu/blocks-inl.h"
#include "backend/cpu/checks.h"
#include "backend/cpu/softmax-inl.h"

// Flash attention on a bfloat16 unit. The softmax now takes as long as the products, so one pass
// over a panel's scores scales, exponentiates, sums, rounds and packs them. Exponents are to
// base 2.
HWY_BEFORE_NAMESPACE();
namespace longtune::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t most_queries = 512;
constexpr float log2_e = std::numbers::log2e_v<float>;

int64_t key_step_of(const AttentionBlock& block) { return block.has_wide_heads() ? 64 : 128; }

// Wide heads leave room for fewer queries.
QuerySteps query_steps(const AttentionBlock& block) {
  const int64_t fitting = most_queries * 64 / padded(block.head_dim());
  return {.multiple = unit_side, .most = std::min(most_queries, fitting - fitting % unit_side)};
}

// 2^x, within 3e-6 of it: far closer than the bfloat16 that it becomes. It keeps NaN.
HWY_INLINE Floats power_of_two(Floats x) {
#if HWY_TARGET == HWY_AVX3
  const Floats fraction{_mm512_reduce_ps(x.raw, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC)};
  // The polynomial with the least relative error on [0, 1] that is exact at 0.
  Floats series = hn::MulAdd(splat(0.0134268096), fraction, splat(0.052242273));
  series = hn::MulAdd(series, fraction, splat(0.241280299));
  series = hn::MulAdd(series, fraction, splat(0.693044833));
  series = hn::MulAdd(series, fraction, splat(1));
  return Floats{_mm512_scalef_ps(series.raw, x.raw)};
#else
  return exponential(x * splat(std::numbers::ln2));
#endif
}

// The upper half is the nearest bfloat16. Ties are too rare among these values to matter.
HWY_INLINE Words roughly_rounded(Floats values) {
  return hn::BitCast(word_tag, values) + splat_word(0x8000U);
}

// One head of some queries, which meets the keys a step at a time.
class QueryPanels {
 protected:
  QueryPanels(const Bfloat16Unit& unit, const AttentionBlock& block, int64_t head, Span queries,
              ThreadBuffers scratch)
      : unit_(unit),
        block_(block),
        head_(head),
        queries_(queries),
        scratch_(scratch),
        width_(padded(block.head_dim())),
        key_step_(key_step_of(block)),
        unscaled_cap_(block.soft_cap() / block.inputs().scale),
        exponent_scale_(block.scale() * log2_e),
        query_columns_(packed(transposed(own_rows(block.inputs().queries)))),
        sums_(scratch_.take(padded(queries.size()) / unit_side * width_, unit_side)) {
    std::fill_n(sums_.data<float>(), sums_.size(), 0.0F);
  }

  Tensor own_rows(Tensor all) const { return block_.slice(all, queries_, head_); }
  Tensor key_rows(Tensor all, Span keys) const {
    return block_.slice(all, keys, block_.key_head_of(head_));
  }
  PairPanels packed(Factor right) {
    return pack_right(take_right(scratch_, right.rows(), right.columns()), right);
  }

  // A panel is named by its queries, counted from the first of this task.
  Parts panels() const { return {{0, queries_.size()}, unit_side}; }
  Span keys_seen(Span panel) const { return block_.keys_seen(panel.shifted(queries_.begin)); }

  // [width, unit_side]: a column for each query, padded like a unit's sums.
  Tensor sums_of(Span panel) const {
    return sums_.slice(Span{0, width_}.shifted(panel.begin / unit_side * width_));
  }
  Tensor unpadded_sums_of(Span panel) const {
    return sums_of(panel).first(block_.head_dim()).slice_columns({0, panel.size()});
  }

  // For the rows of some keys, over the course of `compute_scores` for every panel.
  Prefetcher prefetcher_of(Tensor all, Span keys) const {
    const int64_t steps = sums_.rows() / unit_side * (key_step_ / unit_side);
    return {keys.empty() ? Tensor{} : key_rows(all, keys), steps};
  }

  // Not yet scaled. `packed_keys` are those keys, padded.
  void compute_scores(Tensor scores, Tensor packed_keys, Span keys, Span panel,
                      std::span<Prefetcher> upcoming) const {
    unit_.multiply(scores, packed_keys, query_columns_.columns(panel), Write::assign, upcoming);
    cap_scores(scores, unscaled_cap_);
    hide_unseen(scores, block_, keys, panel.shifted(queries_.begin));
  }

  Bfloat16Unit::Claim unit_;
  const AttentionBlock& block_;
  int64_t head_;
  Span queries_;
  ThreadBuffers scratch_;
  int64_t width_;
  int64_t key_step_;
  double unscaled_cap_;  // the soft cap on scores that are not yet scaled
  float exponent_scale_;
  PairPanels query_columns_;  // [head_dim, queries]
  Tensor sums_;
};

// Merges a block into the queries' outputs. So far, a query's output is its column of the sums over
// its `totals_`, both in units of 2^`peaks_`.
class Forward : QueryPanels {
 public:
  Forward(const Bfloat16Unit& unit, const AttentionBlock& block, int64_t head, Span queries,
          ThreadBuffers scratch)
      : QueryPanels(unit, block, head, queries, scratch),
        key_room_(take_left(scratch_, key_step_, width_)),
        value_room_(take_left(scratch_, width_, key_step_)),
        scores_(scratch_.take(key_step_, unit_side)),
        weights_(take_right(scratch_, key_step_, unit_side)) {}

  void merge_into(const AttentionOutputs& merged) {
    const Tensor values = own_rows(merged.values);
    const Tensor log_sum_exp = merged.log_sum_exp.slice(queries_);
    for (const Span panel : panels()) transpose(unpadded_sums_of(panel), values.slice(panel));
    totals_.fill(1);
    for (int64_t i = 0; i < queries_.size(); ++i) {
      peaks_[i] = log_sum_exp.row<float>(i)[head_] * log2_e;
    }

    const Span seen = block_.keys_seen(queries_);
    for (const Span keys : Parts{seen, key_step_})
      add_keys(keys, keys.shifted(key_step_).overlap(seen));

    for (const Span panel : panels()) {
      for (int64_t lane = 0; lane < unit_side; lane += lanes) {
        rescale(sums_of(panel), lane, splat(1) / load(&totals_[panel.begin + lane]));
      }
      transpose(values.slice(panel), unpadded_sums_of(panel));
    }
    for (int64_t i = 0; i < queries_.size(); ++i) {
      log_sum_exp.row<float>(i)[head_] = peaks_[i] / log2_e + std::log(totals_[i]);
    }
  }

 private:
  void add_keys(Span step, Span next) {
    std::array upcoming{prefetcher_of(block_.inputs().keys, next),
                        prefetcher_of(block_.inputs().values, next)};
    const Tensor keys = pack_left(key_room_, key_rows(block_.inputs().keys, step));
    const Tensor values =
        pack_left(value_room_, transposed(key_rows(block_.inputs().values, step)));
    for (const Span panel : panels()) {
      const Span seen = step.overlap(keys_seen(panel)).shifted(-step.begin);
      if (seen.empty()) continue;
      const Span rows{seen.begin - seen.begin % unit_side, padded(seen.end)};
      const Tensor scores = scores_.first(rows.size());
      const Tensor outputs = sums_of(panel);
      compute_scores(scores, keys.slice(rows), rows.shifted(step.begin).overlap(step), panel,
                     upcoming);
      for (int64_t lane = 0; lane < unit_side; lane += lanes) {
        exponentiate(scores, outputs, panel.begin, lane);
      }
      unit_.multiply(outputs, values.slice_columns(rows), weights_.rows({0, rows.size()}),
                     Write::add);
    }
  }

  // For a vector of queries: raises their peaks to their scores, and fills their `weights_`.
  void exponentiate(const Tensor& scores, const Tensor& outputs, int64_t panel, int64_t lane) {
    const float* const first = scores.data<float>() + lane;
    uint16_t* const weights = weights_.stacked.data<uint16_t>() + 2 * lane;
    const int64_t size = scores.size();
    const Floats scale = splat(exponent_scale_);
    const Floats before = load(&peaks_[panel + lane]);
    // A finite floor keeps NaN from a query that sees none of these keys.
    const Floats peak = hn::Max(hn::Max(highest_of(first, size) * scale, before),
                                splat(std::numeric_limits<float>::lowest()));
    Floats total = splat(0);
#pragma GCC unroll 2
    for (int64_t at = 0; at < size; at += 2 * unit_side) {
      const Floats even = power_of_two(hn::MulSub(load(first + at), scale, peak));
      const Floats odd = power_of_two(hn::MulSub(load(first + at + unit_side), scale, peak));
      store_interleaved(weights + at, roughly_rounded(even), roughly_rounded(odd));
      total = total + (even + odd);
    }
    const Floats change = power_of_two(before - peak);
    store(&peaks_[panel + lane], peak);
    store(&totals_[panel + lane], hn::MulAdd(load(&totals_[panel + lane]), change, total));
    if (!hn::AllTrue(float_tag, before == peak)) rescale(outputs, lane, change);
  }

  static HWY_INLINE Floats highest_of(const float* first, int64_t size) {
    constexpr int64_t chains = 4;
    Registers<chains> highest;
    for (Floats& chain : highest) chain = splat(-infinity);
    for (int64_t at = 0; at < size; at += chains * unit_side) {
#pragma GCC unroll 4
      for (int64_t i = 0; i < chains; ++i) {
        highest[i] = hn::Max(highest[i], load(first + at + i * unit_side));
      }
    }
    return hn::Max(hn::Max(highest[0], highest[1]), hn::Max(highest[2], highest[3]));
  }

  static void rescale(const Tensor& outputs, int64_t lane, Floats factor) {
    auto* const first = outputs.data<float>();
    const int64_t size = outputs.size();
    for (int64_t at = lane; at < size; at += unit_side)
      store(first + at, load(first + at) * factor);
  }

  Tensor key_room_;
  Tensor value_room_;
  Tensor scores_;
  PairPanels weights_;  // [keys, a panel's queries]
  std::array<float, most_queries> peaks_{};
  std::array<float, most_queries> totals_{};
};

// Adds the gradients that flow between the queries and the keys that they are shown. The sums are
// the queries' gradients.
class Backward : QueryPanels {
 public:
  Backward(const Bfloat16Unit& unit, const AttentionBlock& block,
           const BackwardArguments& arguments, int64_t head, Span queries, ThreadBuffers scratch)
      : QueryPanels(unit, block, head, queries, scratch),
        gradients_(arguments.gradients),
        softmax_(block, arguments, head, queries),
        query_rows_(packed(own_rows(block.inputs().queries))),
        d_output_rows_(packed(own_rows(arguments.d_values))),
        d_output_columns_(packed(transposed(own_rows(arguments.d_values)))),
        key_room_(take_left(scratch_, key_step_, width_)),
        transposed_key_room_(take_left(scratch_, width_, key_step_)),
        value_room_(take_left(scratch_, key_step_, width_)),
        scores_(scratch_.take(key_step_, unit_side)),
        d_weights_(scratch_.take(key_step_, unit_side)),
        d_score_pairs_(take_right(scratch_, key_step_, unit_side)),
        // A spare cache line keeps a panel's rows out of each other's cache sets.
        weights_(take_left(scratch_, key_step_, queries.size() + unit_side)),
        d_scores_(take_left(scratch_, key_step_, queries.size() + unit_side)),
        key_sums_(scratch_.take(key_step_, width_)) {}

  // At most `key_step_` keys.
  void add_keys(Span step, Span next) {
    std::array upcoming{
        prefetcher_of(gradients_.values, step), prefetcher_of(gradients_.keys, step),
        prefetcher_of(block_.inputs().keys, next), prefetcher_of(block_.inputs().values, next)};
    const Tensor keys = pack_left(key_room_, key_rows(block_.inputs().keys, step));
    const Tensor key_columns = pack_left(transposed_key_room_, transposed(keys));
    const Tensor values = pack_left(value_room_, key_rows(block_.inputs().values, step));
    const int64_t rows = keys.rows();
    Span seeing{queries_.size(), 0};
    for (const Span panel : panels()) {
      if (step.overlap(keys_seen(panel)).empty()) continue;
      seeing = {std::min(seeing.begin, panel.begin), padded(panel.end)};
      compute_scores(scores_.first(rows), keys, step, panel, upcoming);
      unit_.multiply(d_weights_.first(rows), values, d_output_columns_.columns(panel),
                     Write::assign);
      apply_slope_of_cap(d_weights_.first(rows), scores_, &softmax_.mean_d_weight[panel.begin],
                         unscaled_cap_);
      for (int64_t lane = 0; lane < unit_side; lane += 2 * lanes) {
        differentiate_softmax(rows, panel.begin, lane);
      }
      unit_.multiply(sums_of(panel), key_columns, d_score_pairs_.rows({0, rows}), Write::add);
    }
    if (seeing.empty()) return;
    const Tensor sums = key_sums_.first(rows);
    const auto add_product = [&](Tensor gradients, Tensor left, PairPanels right, float scale) {
      unit_.multiply(sums, left.first(rows).slice_columns(seeing), right.rows(seeing),
                     Write::assign);
      write_sums(key_rows(gradients, step), sums, Write::add, scale);
    };
    add_product(gradients_.values, weights_, d_output_rows_, 1);
    add_product(gradients_.keys, d_scores_, query_rows_, block_.scale());
  }

  void add_query_gradients() const {
    for (const Span panel : panels()) {
      transpose(key_sums_.first(unit_side), sums_of(panel));
      write_sums(own_rows(gradients_.queries).slice(panel), key_sums_, Write::add, block_.scale());
    }
  }

 private:
  // For two vectors of queries: fills their `weights_`, `d_scores_` and `d_score_pairs_`.
  void differentiate_softmax(int64_t keys, int64_t panel, int64_t lane) const {
    const int64_t query = panel + lane;
    const float* const scores = scores_.data<float>() + lane;
    const float* const d_weights = d_weights_.data<float>() + lane;
    uint16_t* const weights = weights_.data<uint16_t>() + query;
    uint16_t* const d_scores = d_scores_.data<uint16_t>() + query;
    uint16_t* const pairs = d_score_pairs_.stacked.data<uint16_t>() + 2 * lane;
    const int64_t stride = weights_.stride();
    const Floats scale = splat(exponent_scale_);
    Registers<2> log_total;
    Registers<2> mean;
    for (int64_t half = 0; half < 2; ++half) {
      log_total[half] = load(&softmax_.log_sum_exp[query + half * lanes]) * splat(log2_e);
      mean[half] = load(&softmax_.mean_d_weight[query + half * lanes]);
    }
    for (int64_t key = 0; key < keys; key += 2) {
      Words weight[4];  // two vectors for each of two keys
      Words d_score[4];
#pragma GCC unroll 4
      for (int64_t i = 0; i < 4; ++i) {
        const int64_t at = (key + i / 2) * unit_side + i % 2 * lanes;
        const Floats exact = power_of_two(hn::MulSub(load(scores + at), scale, log_total[i % 2]));
        weight[i] = roughly_rounded(exact);
        d_score[i] = roughly_rounded(exact * (load(d_weights + at) - mean[i % 2]));
      }
#pragma GCC unroll 2
      for (int64_t i = 0; i < 2; ++i) {
        store_in_order(weights + (key + i) * stride, weight[2 * i], weight[2 * i + 1]);
        store_in_order(d_scores + (key + i) * stride, d_score[2 * i], d_score[2 * i + 1]);
        store_interleaved(pairs + key * unit_side + 2 * i * lanes, d_score[i], d_score[2 + i]);
      }
    }
  }

  const AttentionGradients& gradients_;
  WholeSoftmax<most_queries> softmax_;
  PairPanels query_rows_;        // [queries, head_dim]
  PairPanels d_output_rows_;     // [queries, head_dim]
  PairPanels d_output_columns_;  // [head_dim, queries]
  Tensor key_room_;
  Tensor transposed_key_room_;
  Tensor value_room_;
  Tensor scores_;  // [keys, a panel's queries], as are the next two
  Tensor d_weights_;
  PairPanels d_score_pairs_;
  Tensor weights_;  // bfloat16 [keys, queries], as is the next
  Tensor d_scores_;
  Tensor key_sums_;  // [keys, width]
};

}  // namespace

void UnitKernels::attention(AttentionOutputs merged, AttentionInputs block) {
  if (!in_bfloat16(block.queries, block.keys, block.values)) {
    return VectorKernels::attention(merged, block);
  }
  const AttentionBlock checked{block, merged};
  ensure(wide(merged.values), "attention merges in float32");
  for_each_query_step(workers_, checked, query_steps(checked),
                      [&](int64_t head, Span queries, ThreadBuffers scratch) {
                        Forward{unit_, checked, head, queries, scratch}.merge_into(merged);
                      });
}

void UnitKernels::attention_backward(AttentionGradients gradients, Tensor d_values,
                                     AttentionOutputs merged, AttentionInputs block) {
  if (!in_bfloat16(block.queries, block.keys, block.values, d_values)) {
    return VectorKernels::attention_backward(gradients, d_values, merged, block);
  }
  const BackwardArguments arguments{gradients, d_values, merged};
  const AttentionBlock checked{block, arguments};
  for_each_pair_of_stripes(
      workers_, checked, query_steps(checked), key_step_of(checked),
      [&](int64_t head, Span queries, KeyStripe stripe, ThreadBuffers scratch) {
        Backward backward{unit_, checked, arguments, head, queries, scratch};
        for (; !stripe.empty(); stripe.advance())
          backward.add_keys(stripe.keys(), stripe.next_keys());
        backward.add_query_gradients();
      });
}

}  // namespace longtune::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
