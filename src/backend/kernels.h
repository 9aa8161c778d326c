#pragma once

#include <algorithm>
#include <cfloat>
#include <cstdint>
#include <limits>
#include <numbers>
#include <optional>
#include <span>

#include "backend/delta_rule.h"
#include "backend/dropout.h"
#include "backend/expert_rows.h"
#include "backend/moment_blocks.h"
#include "core/quantized.h"
#include "core/tensor.h"

namespace longtune {

enum class Write { assign, add };
enum class Direction { forward, backward };

// The activation function of a gated MLP. With g at most `limit`, and `up` clamped to it on both
// sides, it is g * sigmoid(g * (linear + cubic * g^2)) * (up + up_offset).
struct Gate {
  static const Gate silu;
  static const Gate gelu_tanh;
  // The sigmoid is flat long before g^2 is this large. Stopping there keeps g^3 finite.
  static constexpr float largest_square = 1e4;

  double linear = 1;
  double cubic = 0;
  double limit = std::numeric_limits<double>::infinity();  // A value at it still has a gradient.
  double up_offset = 0;

  // gpt-oss's.
  static constexpr Gate clamped(double alpha, double limit) {
    return {.linear = alpha, .limit = limit, .up_offset = 1};
  }

  bool operator==(const Gate&) const = default;
};
inline constexpr Gate Gate::silu{};
inline constexpr Gate Gate::gelu_tanh{
    .linear = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi,
    .cubic = 0.044715 * 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi};

// An RMS norm gives x / sqrt(mean(x^2) + epsilon) * (offset + weight). Gemma stores its weights
// around 0, with an offset of 1. Adding that to a bfloat16 weight would lose its low bits.
struct Normalization {
  double epsilon = 0;
  double offset = 0;

  bool operator==(const Normalization&) const = default;
};

// The angles of a rotation over r columns of each head.
struct RotaryAngles {
  // Float64 [1 or 2, r / 2]. A second row is for samples longer than `original_positions`.
  Tensor frequencies;
  // The factor on cos and sin is scale * (1 + growth * ln(1 + floor(position /
  // original_positions))).
  double scale = 1;
  int64_t original_positions = 1;
  double growth = 0;
};

// A matrix as a factor of a matmul.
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
  // Empty for one sample. For packed samples, queries and keys are the same tokens, sample s is the
  // tokens [boundaries[s], boundaries[s + 1]), and the rule holds within each sample. This is host
  // memory, valid during the call only.
  std::span<const int32_t> boundaries;
};

// One block of attention. Query head h reads key and value head h / (heads / key_heads).
struct AttentionInputs {
  Tensor queries;  // [queries, heads * head_dim]
  Tensor keys;     // [keys, key_heads * head_dim]
  Tensor values;   // shaped as the keys
  int64_t head_dim = 0;
  double scale = 0;  // the positive factor on q.k; 1 / sqrt(head_dim) in most models
  Mask mask;
  double soft_cap = 0;  // Unless it is 0, a scaled score z becomes cap * tanh(z / cap).
};

struct AttentionOutputs {
  Tensor values;       // [queries, heads * head_dim]
  Tensor log_sum_exp;  // [queries, heads], wide; of the final scores, natural logarithm
};

// All wide, and shaped as the inputs.
struct AttentionGradients {
  Tensor queries;
  Tensor keys;
  Tensor values;
};

// How the next token is chosen. The steps and their order are those of Transformers.
struct Sampling {
  static constexpr int32_t no_token = -1;
  static constexpr int word_bits = 32;

  double repetition_penalty = 1;
  double temperature = 0;  // 0 takes the likeliest token
  int64_t top_k = 0;       // 0 for all
  double top_p = 1;        // positive
  double min_p = 0;

  // The int32 words that have a bit for each token.
  static int64_t words_for(int64_t vocabulary) { return divide_up(vocabulary, word_bits); }
  bool is_greedy() const { return temperature == 0; }
  bool has_top_k(int64_t vocabulary) const { return top_k > 0 && top_k < vocabulary; }
  // The temperature, as a float32 that is neither 0 nor infinite.
  float divisor() const {
    return static_cast<float>(std::clamp<double>(temperature, FLT_MIN, FLT_MAX));
  }
};

enum class OptimizerKind { adamw, rmsprop, sgd, adamw_8bit };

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

// The optimizer's running means. Those that its kind does not keep are empty.
struct Moments {
  Tensor mean;    // AdamW
  Tensor square;  // AdamW and RMSprop
};

// AdamW's running means in 8 bits, as bitsandbytes has them. A value is the entry of a dynamic map
// that its code names, times its block's scale.
struct CodedMoments {
  Tensor mean;    // bytes [1, edges.count]
  Tensor square;  // the same
  Tensor scales;  // wide [edges.blocks, 2]: of the mean, and of the square
  Tensor maps;    // wide [2, 256]: the signed dynamic map for the mean, and the unsigned one
  BlockEdges edges;
};

// All the arithmetic of the engine. Kernels run in the order of their calls, and a call may return
// before its kernel has run. They take device tensors with any row stride, outputs first. No tensor
// is empty unless the kernel says that it may be.
//
// Types: a "wide" tensor is float32 (float64 on the reference back end). Any other tensor is wide
// or bfloat16, whatever the types of the rest, and a weight may be float16 too. Indices are int32
// [rows, 1], and are in range.
//
// Precision: arithmetic is wide, and an output is rounded once, to nearest even. On the CPU, equal
// calls give equal bits, whatever the addresses and strides of their tensors. A NaN among the
// inputs reaches the outputs.
class Kernels {
 public:
  Kernels() = default;
  Kernels(const Kernels&) = delete;
  Kernels& operator=(const Kernels&) = delete;
  virtual ~Kernels() = default;

#define LONGTUNE_KERNEL(name, parameters, cost) virtual void name parameters = 0;
#include "backend/kernel_list.inc"

  // These are sequences of those kernels, which a back end may fuse into one pass over memory.

  virtual void add_and_norm(Tensor out, Tensor x, Tensor residual, Tensor weight,
                            Normalization rule) {
    add(x, residual);
    rms_norm(out, x, weight, rule);
  }

  // The weight is [1, head_dim]. A fused form need not round between the two steps.
  virtual void norm_and_rotate(Tensor out, Tensor x, Tensor weight, Normalization rule,
                               Tensor table) {
    rms_norm(out, x, weight, rule);
    rotate(out, out, table, weight.columns(), Direction::forward);
  }

  // Attention for queries that see only this block. `out.values` need not be wide. `staging` is
  // wide scratch of the same shape, which a fused form does without.
  virtual void lone_attention(AttentionOutputs out, Tensor staging, AttentionInputs block) {
    fill(staging, 0);
    fill(out.log_sum_exp, -std::numeric_limits<double>::infinity());
    attention({staging, out.log_sum_exp}, block);
    convert(out.values, staging);
  }

  // The queries' gradient replaces `d_values`, and `gradients.queries` is only scratch. The
  // gradients of the keys and values are assigned.
  virtual void lone_attention_backward(AttentionGradients gradients, Tensor d_values,
                                       AttentionOutputs out, AttentionInputs block) {
    for (const Tensor sums : {gradients.queries, gradients.keys, gradients.values}) fill(sums, 0);
    attention_backward(gradients, d_values, out, block);
    convert(d_values, gradients.queries);
  }
};

}  // namespace longtune
