#pragma once

#include "core/tensor.h"

namespace longtune {

// What the kernels of a gated delta rule are given. In place of keys and values, each value head
// remembers one matrix S [key_dim, value_dim], its state. Each token does this to it:
//
//   S = exp(log_decay) * S
//   S += key (strength * (value - S^T key))^T
//   output = S^T query
//
// A token at position 0 begins a sample, and finds S = 0. Nothing that came before reaches it or
// any later token, not even as a rounding error.

// Value head h reads query and key head h / (value_heads / key_heads).
struct DeltaHeads {
  static constexpr int64_t largest_dim = 256;

  int64_t key_heads = 0;
  int64_t value_heads = 0;
  int64_t key_dim = 0;
  int64_t value_dim = 0;

  int64_t key_width() const { return key_heads * key_dim; }
  int64_t value_width() const { return value_heads * value_dim; }
  // The heads' states lie one below the other, in a wide and contiguous [state_rows, value_dim].
  int64_t state_rows() const { return value_heads * key_dim; }
  int64_t state_values() const { return state_rows() * value_dim; }
  bool operator==(const DeltaHeads&) const = default;
};

// A row for each token: the rule's inputs, or their gradients. The first three have one type.
struct DeltaTokens {
  Tensor queries;  // [tokens, key_width]
  Tensor keys;     // the same; no head is longer than 1
  Tensor values;   // [tokens, value_width]
  // Wide [tokens, 2 * value_heads]: (strengths, from 0 to 1 | log_decays, finite and at most 0).
  Tensor rates;
};

struct DeltaInputs : DeltaTokens {
  DeltaHeads heads;
  Tensor positions;  // within their samples
  // Wide [1, Traits::delta_scratch_values], of any contents. decode_delta_rule needs none.
  Tensor scratch = {};
};

// What some tokens do to any state that comes in: S = matrix S + offset, head by head. Both are
// wide and contiguous.
struct StateMap {
  Tensor matrix;  // [state_rows, key_dim]; exactly 0 if a sample begins among the tokens
  Tensor offset;  // shaped as the state
};

// How a head's decay depends on its token. Both are weights [1, value_heads], or their gradients.
struct DecayWeights {
  Tensor log_scale;
  Tensor bias;
};

// A causal convolution of each column by itself, and then a SiLU:
//
//   out[i][c] = silu(the sum over j of weight[c][j] * x[i + j + 1 - taps][c])
//
// Rows before x are those of `history`. A row before token i's sample counts as 0.
struct ConvolutionInputs {
  static constexpr int64_t most_taps = 8;

  Tensor x;
  Tensor history;    // wide, contiguous and finite [taps - 1, columns], the latest row last
  Tensor weight;     // contiguous [columns, taps], with at least 2 taps
  Tensor positions;  // within their samples
};

}  // namespace longtune
