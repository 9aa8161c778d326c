#define HWY_TARGET_INCLUDE "backend/cpu/attention.cpp"
#include "backend/cpu/each_target.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "backend/cpu/attention_tasks.h"
#include "backend/cpu/blocks-inl.h"
#include "backend/cpu/checks.h"
#include "backend/cpu/softmax-inl.h"
#include "backend/cpu/vector_kernels-inl.h"

// Flash attention on the vector unit.
HWY_BEFORE_NAMESPACE();
namespace longtune::cpu::HWY_NAMESPACE {
namespace {

QuerySteps steps_of_at_most(int64_t queries, const AttentionBlock& block) {
  return {.multiple = panel_width, .most = block.has_wide_heads() ? queries / 2 : queries};
}

int64_t in_whole_panels(Span queries) { return round_up(queries.size(), panel_width); }

// Merges a block into one head of some queries. So far, a query's output is its column of
// `outputs_` over its `totals_`, both in units of e^`peaks_`.
class Forward {
 public:
  static constexpr int64_t most_queries = 256;
  static constexpr int64_t key_step = 16 * patch_rows;

  Forward(const AttentionBlock& block, int64_t head, Span queries, ThreadBuffers scratch)
      : block_(block),
        head_(head),
        queries_(queries),
        packed_queries_(pack(scratch.take(block.head_dim(), in_whole_panels(queries)),
                             transposed(block.slice(block.inputs().queries, queries, head)))),
        output_buffer_(scratch.take(block.head_dim(), in_whole_panels(queries))),
        key_buffer_(scratch.take(key_step, block.head_dim())),
        value_buffer_(scratch.take(key_step, block.head_dim())),
        score_buffer_(scratch.take(key_step, panel_width)) {}

  void merge_into(const AttentionOutputs& merged) {
    const Tensor values = block_.slice(merged.values, queries_, head_);
    const Tensor log_sum_exp = merged.log_sum_exp.slice(queries_);
    outputs_ = pack(output_buffer_, transposed(values));
    totals_.fill(1);
    for (int64_t i = 0; i < queries_.size(); ++i) peaks_[i] = log_sum_exp.row<float>(i)[head_];

    const Span seen = block_.keys_seen(queries_);
    for (int64_t step = seen.begin / key_step; step * key_step < seen.end; ++step) {
      add_keys(block_.keys().part(step, key_step).overlap(seen));
    }

    for (int64_t panel = 0; panel * panel_width < queries_.size(); ++panel) {
      const Span rows = Span{0, queries_.size()}.part(panel, panel_width);
      for (int64_t vector = 0; vector < panel_vectors; ++vector) {
        rescale(panel, vector, splat(1) / load(&totals_[rows.begin + vector * lanes]));
      }
      transpose(values.slice(rows), outputs_.panel(panel).slice_columns({0, rows.size()}));
    }
    for (int64_t i = 0; i < queries_.size(); ++i) {
      log_sum_exp.row<float>(i)[head_] = peaks_[i] + std::log(totals_[i]);
    }
  }

 private:
  void add_keys(Span step) {
    const int64_t key_head = block_.key_head_of(head_);
    const Tensor keys = stage(key_buffer_, block_.slice(block_.inputs().keys, step, key_head));
    const Tensor values =
        stage(value_buffer_, block_.slice(block_.inputs().values, step, key_head));
    for (int64_t panel = 0; panel * panel_width < queries_.size(); ++panel) {
      const Span queries = queries_.part(panel, panel_width);
      const Span seen = step.overlap(block_.keys_seen(queries));
      if (seen.empty()) continue;
      const Span rows = seen.shifted(-step.begin);
      const Tensor scores = score_buffer_.first(seen.size());
      multiply(scores, keys.slice(rows), {packed_queries_.panel(panel), block_.head_dim()},
               Write::assign, block_.scale());
      cap_scores(scores, block_.soft_cap());
      hide_unseen(scores, block_, seen, queries);
      exponentiate(scores, panel);
      multiply(outputs_.panel(panel), transposed(values.slice(rows)), {scores, seen.size()},
               Write::add);
    }
  }

  // Raises a panel's peaks to its scores, and turns those into weights in the new units.
  void exponentiate(Tensor scores, int64_t panel) {
    auto* const first = scores.data<float>();
    const int64_t size = scores.size();
    // A finite floor keeps NaN from a query that sees none of these keys.
    Registers<panel_vectors> highest;
    for (Floats& floor : highest) floor = splat(std::numeric_limits<float>::lowest());
    for (int64_t at = 0; at < size; at += panel_width) {
#pragma GCC unroll 4
      for (int64_t vector = 0; vector < panel_vectors; ++vector) {
        highest[vector] = hn::Max(highest[vector], load(first + at + vector * lanes));
      }
    }
    for (int64_t vector = 0; vector < panel_vectors; ++vector) {
      const int64_t query = panel * panel_width + vector * lanes;
      const Floats peak = hn::Max(load(&peaks_[query]), highest[vector]);
      const Floats change = exponential(load(&peaks_[query]) - peak);
      Floats total = splat(0);
      for (int64_t at = vector * lanes; at < size; at += panel_width) {
        const Floats weight = exponential(load(first + at) - peak);
        store(first + at, weight);
        total = total + weight;
      }
      store(&peaks_[query], peak);
      store(&totals_[query], hn::MulAdd(load(&totals_[query]), change, total));
      rescale(panel, vector, change);
    }
  }

  void rescale(int64_t panel, int64_t vector, Floats factor) {
    const Tensor outputs = outputs_.panel(panel);
    auto* const first = outputs.data<float>();
    for (int64_t at = vector * lanes; at < outputs.size(); at += panel_width) {
      store(first + at, load(first + at) * factor);
    }
  }

  const AttentionBlock& block_;
  int64_t head_;
  Span queries_;
  Panels packed_queries_;  // [head_dim, queries]
  Panels outputs_;         // [head_dim, queries]
  Tensor output_buffer_;
  Tensor key_buffer_;
  Tensor value_buffer_;
  Tensor score_buffer_;
  std::array<float, most_queries> peaks_{};
  std::array<float, most_queries> totals_{};
};

// Adds the gradients that flow between one head of up to `query_step` queries and the keys it is
// shown.
class Backward {
 public:
  static constexpr int64_t query_step = 128;
  static constexpr int64_t key_step = 16 * patch_rows;

  Backward(const AttentionBlock& block, const BackwardArguments& arguments, int64_t head,
           Span queries, ThreadBuffers scratch)
      : block_(block),
        gradients_(arguments.gradients),
        head_(head),
        queries_(queries),
        softmax_(block, arguments, head, queries) {
    const int64_t width = round_up(block.head_dim(), panel_width);
    const Tensor query_rows = block.slice(block.inputs().queries, queries, head);
    const Tensor d_output_rows = block.slice(arguments.d_values, queries, head);
    query_rows_ = pack(scratch.take(queries.size(), width), query_rows);
    query_columns_ = pack(scratch.take(width, in_whole_panels(queries)), transposed(query_rows));
    d_output_rows_ = pack(scratch.take(queries.size(), width), d_output_rows);
    d_output_columns_ =
        pack(scratch.take(width, in_whole_panels(queries)), transposed(d_output_rows));
    buffer_ = scratch.take(key_step, width);
    weights_ = scratch.take(key_step, query_step);
    d_scores_ = scratch.take(key_step, query_step);
  }

  // At most `key_step` keys.
  void add_keys(Span keys) {
    const int64_t key_head = block_.key_head_of(head_);
    const float scale = block_.scale();
    const Tensor key_rows = block_.slice(block_.inputs().keys, keys, key_head);
    const Tensor value_rows = block_.slice(block_.inputs().values, keys, key_head);
    // Whole vectors are computed. The lanes beyond the last query are then left out.
    const Span computed{0, round_up(queries_.size(), lanes)};
    const Tensor weights = weights_.first(keys.size()).slice_columns(computed);
    const Tensor d_scores = d_scores_.first(keys.size()).slice_columns(computed);

    multiply(weights, widened(key_rows), query_columns_, Write::assign, scale);
    multiply(d_scores, widened(value_rows), d_output_columns_, Write::assign);
    cap_scores(weights, block_.soft_cap());
    apply_slope_of_cap(d_scores, weights, softmax_.mean_d_weight.data(), block_.soft_cap());
    hide_unseen(weights, block_, keys, queries_);
    differentiate_softmax(weights, d_scores);

    const Span used{0, queries_.size()};
    multiply(block_.slice(gradients_.values, keys, key_head), weights.slice_columns(used),
             d_output_rows_, Write::add);
    multiply(block_.slice(gradients_.keys, keys, key_head), d_scores.slice_columns(used),
             query_rows_, Write::add, scale);
    multiply(block_.slice(gradients_.queries, queries_, head_),
             transposed(d_scores.slice_columns(used)), pack(buffer_, key_rows), Write::add, scale);
  }

 private:
  Tensor widened(Tensor rows) const { return wide(rows) ? rows : stage(buffer_, rows); }

  // In place: scores become weights, and the weights' gradients become the scores'.
  void differentiate_softmax(Tensor weights, Tensor d_scores) const {
    auto* const first_weight = weights.data<float>();
    auto* const first_d_score = d_scores.data<float>();
    for (int64_t query = 0; query < weights.columns(); query += lanes) {
      const Floats log_sum_exp = load(&softmax_.log_sum_exp[query]);
      const Floats mean = load(&softmax_.mean_d_weight[query]);
      for (int64_t at = query; at < weights.rows() * query_step; at += query_step) {
        const Floats weight = exponential(load(first_weight + at) - log_sum_exp);
        store(first_weight + at, weight);
        store(first_d_score + at, weight * (load(first_d_score + at) - mean));
      }
    }
  }

  const AttentionBlock& block_;
  const AttentionGradients& gradients_;
  int64_t head_;
  Span queries_;
  WholeSoftmax<query_step> softmax_;
  Panels query_rows_;        // [queries, head_dim]
  Panels query_columns_;     // [head_dim, queries]
  Panels d_output_rows_;     // [queries, head_dim]
  Panels d_output_columns_;  // [head_dim, queries]
  Tensor buffer_;
  Tensor weights_;
  Tensor d_scores_;
};

}  // namespace

void VectorKernels::attention(AttentionOutputs merged, AttentionInputs block) {
  const AttentionBlock checked{block, merged};
  ensure(wide(merged.values), "attention merges in float32");
  for_each_query_step(workers_, checked, steps_of_at_most(Forward::most_queries, checked),
                      [&](int64_t head, Span queries, ThreadBuffers scratch) {
                        Forward{checked, head, queries, scratch}.merge_into(merged);
                      });
}

void VectorKernels::attention_backward(AttentionGradients gradients, Tensor d_values,
                                       AttentionOutputs merged, AttentionInputs block) {
  const BackwardArguments arguments{gradients, d_values, merged};
  const AttentionBlock checked{block, arguments};
  for_each_pair_of_stripes(
      workers_, checked, steps_of_at_most(Backward::query_step, checked), Backward::key_step,
      [&](int64_t head, Span queries, KeyStripe stripe, ThreadBuffers scratch) {
        Backward backward{checked, arguments, head, queries, scratch};
        for (; !stripe.empty(); stripe.advance()) backward.add_keys(stripe.keys());
      });
}

}  // namespace longtune::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
