#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "backend/dropout.h"
#include "core/tensor.h"

namespace longtune {

enum class Write { assign, add };
enum class Direction { forward, backward };

// A matrix as a factor of a product.
struct Factor {
  Tensor tensor;
  bool transposed = false;

  // NOLINTNEXTLINE(google-explicit-constructor): a plain matrix is the usual factor
  Factor(Tensor matrix) : tensor(matrix) {}
  int64_t rows() const { return transposed ? tensor.columns() : tensor.rows(); }
  int64_t columns() const { return transposed ? tensor.rows() : tensor.columns(); }
};

inline Factor transposed(Tensor matrix) {
  Factor factor{matrix};
  factor.transposed = true;
  return factor;
}

// Which keys a query sees, by flash attention's rule: with e = keys - queries, query i sees keys
// i + e - left to i + e + right. A side without a value is unbounded. Every query sees some key.
struct Mask {
  std::optional<int64_t> left;
  std::optional<int64_t> right;
  // Empty for one sample. Otherwise queries and keys are the same tokens, sample s is the tokens
  // [boundaries[s], boundaries[s + 1]), and the rule holds within each. Host memory, valid during
  // the call only.
  std::span<const int32_t> boundaries;
};

// One block of attention. Query head h reads key and value head h / (heads / key_heads), and
// scores are scaled by 1 / sqrt(head_dim).
struct AttentionInputs {
  Tensor queries;  // [queries, heads * head_dim]
  Tensor keys;     // [keys, key_heads * head_dim]
  Tensor values;   // as keys
  int64_t head_dim = 0;
  Mask mask;
};

struct AttentionOutputs {
  Tensor values;       // [queries, heads * head_dim]
  Tensor log_sum_exp;  // [queries, heads], wide; of the scaled scores, natural logarithm
};

// All wide, and shaped as the inputs.
struct AttentionGradients {
  Tensor queries;
  Tensor keys;
  Tensor values;
};

enum class OptimizerKind { adamw, rmsprop, sgd };

// One optimizer step, as torch.optim defines it. RMSprop and SGD have no momentum and add their
// decay to the gradient. RMSprop's alpha is `beta2`.
struct OptimizerStep {
  OptimizerKind kind = OptimizerKind::adamw;
  int64_t step = 1;           // from 1, for AdamW's bias correction
  double gradient_scale = 1;  // from clipping; applied first
  double rate = 0;
  double decay = 0;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
};

// The running means that a rule keeps. Those it does not keep are empty.
struct Moments {
  Tensor mean;    // AdamW
  Tensor square;  // AdamW and RMSprop
};

// All the arithmetic of the engine. Kernels run in the order of their calls and may return before
// they have run. They take device tensors, outputs first, with any row stride, and never empty
// ones unless said.
//
// A "wide" tensor is float32 (float64 for the reference). Any other is wide or bfloat16, each
// independently of the rest, and a weight may be float16 too. Indices are int32 [rows, 1], in
// range. Arithmetic is wide, and an output is rounded once, to nearest even. Equal calls give equal
// bits on the CPU, wherever their tensors lie and whatever their strides. NaN is never hidden.
class Kernels {
 public:
  Kernels() = default;
  Kernels(const Kernels&) = delete;
  Kernels& operator=(const Kernels&) = delete;
  virtual ~Kernels() = default;

  virtual void fill(Tensor out, double value) = 0;

  // out = in, in out's type.
  virtual void convert(Tensor out, Tensor in) = 0;

  // out += in.
  virtual void add(Tensor out, Tensor in) = 0;

  // out = or += scale * a b. At most one factor is transposed, and either may be a weight.
  virtual void gemm(Tensor out, Factor a, Factor b, Write write, double scale) = 0;

  // out[i] += bias, a weight [1, columns].
  virtual void add_bias(Tensor out, Tensor bias) = 0;

  // out[i] *= factors[i], which are float32 [rows, 1].
  virtual void scale_rows(Tensor out, Tensor factors) = 0;

  // sums, wide [1, columns], += the sum of in's rows.
  virtual void add_column_sums(Tensor sums, Tensor in) = 0;

  // total, wide [1, 1], += the sum of the squares of `in`, which is wide and contiguous.
  virtual void add_squares(Tensor total, Tensor in) = 0;

  // out[i] = table[indices[i]]. The table may be a weight.
  virtual void gather_rows(Tensor out, Tensor table, Tensor indices) = 0;

  // table[indices[i]] += in[i], for each i whose index is not `skipped`. Indices may repeat if the
  // table is wide.
  virtual void scatter_add_rows(Tensor table, Tensor in, Tensor indices, int32_t skipped) = 0;

  // table[indices[i]] = in[i]. No index repeats.
  virtual void scatter_rows(Tensor table, Tensor in, Tensor indices) = 0;

  // out = x / sqrt(mean(x^2) + epsilon) * weight. The weight is [1, width], and each run of
  // `width` columns of a row (the whole row, or a head) is normalised by itself.
  virtual void rms_norm(Tensor out, Tensor x, Tensor weight, double epsilon) = 0;

  // d_x = or += the input's gradient; it may be d_out itself when assigned. d_weight, wide, += the
  // weight's, unless it is empty.
  virtual void rms_norm_backward(Tensor d_x, Tensor d_weight, Tensor d_out, Tensor x, Tensor weight,
                                 double epsilon, Write write) = 0;

  // table[i], wide [head_dim], = scale * (cos a | sin a) for the angles a = positions[i] *
  // frequencies. Frequencies are float64 [1, head_dim / 2]. Exact to float32 at any position.
  virtual void rotary_table(Tensor table, Tensor positions, Tensor frequencies, double scale) = 0;

  // Turns each head (u | v) of x into (u cos - v sin | v cos + u sin); backward negates sin. `out`
  // may be x itself.
  virtual void rotate(Tensor out, Tensor x, Tensor table, Direction direction) = 0;

  // out = silu(gate) * up, where gate_up is (gate | up).
  virtual void swiglu(Tensor out, Tensor gate_up) = 0;
  virtual void swiglu_backward(Tensor d_gate_up, Tensor d_out, Tensor gate_up) = 0;

  // out = or += in / (1 - probability) where `dropout` keeps a value, and 0 elsewhere. It is its
  // own backward.
  virtual void dropout(Tensor out, Tensor in, Tensor samples, Tensor positions, Dropout dropout,
                       Write write) = 0;

  // losses[i], wide [rows, 1], = weights[i] * -log softmax(logits[i])[targets[i]]. Logits are wide
  // and weights float32 [rows, 1]. d_logits = that loss's gradient, unless it is empty; it may be
  // `logits` itself.
  virtual void cross_entropy(Tensor losses, Tensor d_logits, Tensor logits, Tensor targets,
                             Tensor weights) = 0;

  // Merges one block into `merged`, which is wide and holds attention over the keys seen so far:
  // zeros with a log-sum-exp of minus infinity before the first block.
  virtual void attention(AttentionOutputs merged, AttentionInputs block) = 0;

  // gradients += one block's share, given the outputs merged over all of its queries' blocks. Their
  // values need not be wide here.
  virtual void attention_backward(AttentionGradients gradients, Tensor d_values,
                                  AttentionOutputs merged, AttentionInputs block) = 0;

  // Attention for one token of each of several sequences: query i sees the rows seen[i] of the keys
  // and values, and the mask is not used. `seen` is host memory, valid during the call only.
  virtual void decode_attention(Tensor out, AttentionInputs cache, std::span<const Span> seen) = 0;

  // All wide, contiguous and of one shape.
  virtual void optimize(Tensor weights, Moments moments, Tensor gradients,
                        OptimizerStep update) = 0;

  // The rest are sequences of the above, which a back end may fuse into one pass over memory.

  virtual void add_and_norm(Tensor out, Tensor x, Tensor residual, Tensor weight, double epsilon) {
    add(x, residual);
    rms_norm(out, x, weight, epsilon);
  }

  // The weight is [1, head_dim]. What lies between the two steps need not be rounded.
  virtual void norm_and_rotate(Tensor out, Tensor x, Tensor weight, double epsilon, Tensor table) {
    rms_norm(out, x, weight, epsilon);
    rotate(out, out, table, Direction::forward);
  }
};

}  // namespace longtune
