#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <variant>

#include "backend/kernels.h"

namespace longtune {

// The most tokens that a query sees on one side, itself included. Without a value, all.
using Window = std::optional<int64_t>;

// An RMS norm with a learned weight.
struct NormSpec {
  std::string_view name;  // of its module within the layer, such as "input_layernorm"
  Normalization rule;

  bool operator==(const NormSpec&) const = default;
};

// The norms of queries and keys, which come before their rotation.
struct HeadNormSpec {
  Normalization rule;
  bool spans_all_heads = false;    // Otherwise each head is normalised by itself.
  bool normalizes_values = false;  // Each head of values is too, without a weight.

  bool operator==(const HeadNormSpec&) const = default;
};

// Layers may attend to the keys and values of an earlier layer. A model has at most one layer with
// a window that lends its own, and one without. Each lends to the layers of its own kind.
enum class KeySharing { none, lends, borrows };

// Softmax attention, in which groups of query heads share a key-value head.
struct AttentionSpec {
  int64_t heads = 0;
  int64_t key_heads = 0;
  int64_t head_dim = 0;
  double scale = 1;     // the factor on each product of a query and a key
  double soft_cap = 0;  // Unless it is 0, a scaled score z becomes soft_cap * tanh(z / soft_cap).
  Window window = {};
  // Which of the model's rotary embeddings turns queries and keys. Without one they stay as they
  // are.
  std::optional<size_t> rotary = 0;
  std::optional<HeadNormSpec> head_norms = {};
  bool query_key_value_bias = false;
  bool output_bias = false;
  bool is_fused = false;         // One matrix, qkv_proj, gives queries, keys and values.
  bool keys_are_values = false;  // There is no v_proj, and k_proj's output takes its place.
  KeySharing sharing = KeySharing::none;
  bool has_sinks = false;  // Each head's softmax has one more score, which is learned.
  // In q_proj, each head's queries are followed by as many gates. Its output is times their
  // sigmoid.
  bool has_gates = false;

  int64_t query_width() const { return heads * head_dim; }
  int64_t key_width() const { return key_heads * head_dim; }
  bool operator==(const AttentionSpec&) const = default;
};

// Qwen's linear attention, `linear_attn`: a short causal convolution, the gated delta rule that
// backend/delta_rule.h defines, and a gated norm of each head's output.
struct DeltaNetSpec {
  DeltaHeads heads;
  int64_t taps = 0;  // of the convolution
  Normalization norm;
  // Qwen3-Next has two matrices, in_proj_qkvz and in_proj_ba, whose rows go key head by key head.
  // Qwen3.5 has in_proj_qkv, in_proj_z, in_proj_b and in_proj_a.
  bool is_grouped_by_heads = false;

  bool operator==(const DeltaNetSpec&) const = default;
};

// down(activation(gate(x)) * up(x))
struct MlpSpec {
  int64_t width = 0;
  Gate activation = Gate::silu;
  bool bias = false;
  bool is_fused = false;          // One matrix, gate_up_proj, gives both.
  std::string_view name = "mlp";  // of its module within the layer
  // Of a module that gives one number z for each token. The output is then times sigmoid(z).
  std::string_view output_gate = {};

  bool operator==(const MlpSpec&) const = default;
};

// Gives each token a probability for each expert, and chooses the likeliest ones.
struct RouterSpec {
  std::string_view name;   // of its module within the layer, such as "mlp.gate"
  bool normalizes = true;  // The chosen experts' weights are their probabilities, or add up to 1.
  bool bias = false;
  // Gemma 4's router normalises its input, has a linear layer `proj`, and scales each weight by a
  // learned number for its expert.
  std::optional<Normalization> norm = {};

  bool operator==(const RouterSpec&) const = default;
};

// A mixture of experts: the weighted sum of those MLPs that a router chooses for the token.
//
// Whatever the files have, the engine's matrices are NAME.gate_up_proj.weight, which is [count,
// 2 * width, hidden] with each expert's gate rows before its up rows, and NAME.down_proj.weight,
// [count, hidden, width]. Their biases are NAME.gate_up_proj.bias and NAME.down_proj.bias.
struct ExpertsSpec {
  std::string_view name;  // of its module within the layer, such as "mlp.experts"
  int64_t count = 0;
  int64_t chosen = 0;  // for each token
  int64_t width = 0;   // of each
  Gate activation = Gate::silu;
  bool bias = false;
  RouterSpec router;
  std::optional<NormSpec> input_norm = {};  // for the experts alone, and not for the router

  bool operator==(const ExpertsSpec&) const = default;
};

// What surrounds a block: x += scale * after(block(before(x))). Either norm may be missing.
struct ResidualSpec {
  std::optional<NormSpec> before = {};
  std::optional<NormSpec> after = {};
  double scale = 1;

  bool operator==(const ResidualSpec&) const = default;
};

// The sum of a mixture of experts and an MLP that every token goes through. Only Gemma 4 has norms
// here.
struct SharedExpertSpec {
  MlpSpec shared;
  ExpertsSpec experts;
  ResidualSpec around_shared = {};
  std::optional<NormSpec> after_experts = {};

  bool operator==(const SharedExpertSpec&) const = default;
};

// A layer has two blocks. Its mixer carries information between tokens, and its feed-forward works
// on each token alone. A new kind of block is one more alternative here.
using MixerSpec = std::variant<AttentionSpec, DeltaNetSpec>;
using FeedForwardSpec = std::variant<MlpSpec, ExpertsSpec, SharedExpertSpec>;

// Gemma 4's per-layer embeddings: a second, narrow embedding of each token for every layer, which
// the layer mixes into the residual stream after its feed-forward.
struct PerLayerEmbeddingSpec {
  int64_t vocabulary = 0;  // at least the model's
  int64_t width = 0;       // for one layer
  Gate activation = Gate::gelu_tanh;
  Normalization norm;

  bool operator==(const PerLayerEmbeddingSpec&) const = default;
};

// The arithmetic of one layer.
struct LayerSpec {
  MixerSpec mixer;
  ResidualSpec around_mixer;
  FeedForwardSpec feed_forward;
  ResidualSpec around_feed_forward;
  // Whether its output is multiplied by layer_scalar, a stored number that is never trained.
  bool has_scalar = false;

  // For a layer that is known to have these blocks.
  AttentionSpec& attention() { return std::get<AttentionSpec>(mixer); }
  const AttentionSpec& attention() const { return std::get<AttentionSpec>(mixer); }
  MlpSpec& mlp() { return std::get<MlpSpec>(feed_forward); }

  // Null in a dense layer.
  const ExpertsSpec* experts() const {
    const auto* with_shared = std::get_if<SharedExpertSpec>(&feed_forward);
    return with_shared != nullptr ? &with_shared->experts : std::get_if<ExpertsSpec>(&feed_forward);
  }
  bool operator==(const LayerSpec&) const = default;
};

}  // namespace longtune
