#pragma once

#include <cstdint>

#include "backend/attention_calls.h"

namespace longtune::cpu {

struct BackwardArguments {
  AttentionGradients gradients;
  Tensor d_values;
  AttentionOutputs merged;
};

// A block of attention whose arguments have been checked: its heads, and who sees whom.
class AttentionBlock {
 public:
  static constexpr int64_t largest_head_dim = 512;

  AttentionBlock(const AttentionInputs& inputs, const AttentionOutputs& merged);
  AttentionBlock(const AttentionInputs& inputs, const BackwardArguments& arguments);

  const AttentionInputs& inputs() const { return inputs_; }
  Span queries() const { return {0, inputs_.queries.rows()}; }
  Span keys() const { return {0, inputs_.keys.rows()}; }
  int64_t head_dim() const { return inputs_.head_dim; }
  int64_t heads() const { return inputs_.queries.columns() / head_dim(); }
  int64_t key_heads() const { return inputs_.keys.columns() / head_dim(); }
  int64_t group_size() const { return heads() / key_heads(); }
  int64_t key_head_of(int64_t head) const { return head / group_size(); }
  float scale() const { return static_cast<float>(inputs_.scale); }
  double soft_cap() const { return inputs_.soft_cap; }
  // Such heads leave room in a thread's buffers for only half as many tokens.
  bool has_wide_heads() const { return head_dim() > largest_head_dim / 2; }

  // The work of one matmul of all queries with all keys.
  int64_t multiply_adds() const { return inputs_.queries.size() * keys().size(); }

  // Some rows of one head of a tensor.
  Tensor slice(Tensor tensor, Span rows, int64_t head) const {
    return tensor.slice(rows).slice_columns({head * head_dim(), (head + 1) * head_dim()});
  }

  Span keys_seen_by(int64_t query) const { return longtune::keys_seen_by(inputs_, query); }
  Span keys_seen(Span queries) const { return longtune::keys_seen(inputs_, queries); }

  Span keys_seen_by_all(Span queries) const {
    return keys_seen_by(queries.begin).overlap(keys_seen_by(queries.end - 1));
  }

 private:
  AttentionInputs inputs_;
};

}  // namespace longtune::cpu
