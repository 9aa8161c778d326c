#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <variant>

namespace longtune {

// The most tokens that a query sees on one side, itself included. Without a value, all.
using Window = std::optional<int64_t>;

// An RMS norm with a learned weight.
struct NormSpec {
  std::string_view name;  // of its module within the layer, such as "input_layernorm"
  double epsilon = 0;

  bool operator==(const NormSpec&) const = default;
};

// Softmax attention, in which groups of query heads share a key-value head.
struct AttentionSpec {
  int64_t heads = 0;
  int64_t key_heads = 0;
  int64_t head_dim = 0;
  double scale = 1;  // the factor on each product of a query and a key
  Window window = {};
  // Which of the model's rotary embeddings turns queries and keys. Without one they stay as they
  // are.
  std::optional<size_t> rotary = 0;
  // With a value, each head of queries and of keys is normalised before it is rotated.
  std::optional<double> head_norm_epsilon = {};
  bool query_key_value_bias = false;
  bool output_bias = false;

  int64_t query_width() const { return heads * head_dim; }
  int64_t key_width() const { return key_heads * head_dim; }
  bool operator==(const AttentionSpec&) const = default;
};

// down(silu(gate(x)) * up(x))
struct MlpSpec {
  int64_t width = 0;
  bool bias = false;

  bool operator==(const MlpSpec&) const = default;
};

// A layer has two blocks. Its mixer carries information between tokens, and its feed-forward works
// on each token alone. A new kind of block is one more alternative here.
using MixerSpec = std::variant<AttentionSpec>;
using FeedForwardSpec = std::variant<MlpSpec>;

// What surrounds a block: x += scale * after(block(before(x))). Either norm may be missing.
struct ResidualSpec {
  std::optional<NormSpec> before = {};
  std::optional<NormSpec> after = {};
  double scale = 1;

  bool operator==(const ResidualSpec&) const = default;
};

// The arithmetic of one layer.
struct LayerSpec {
  MixerSpec mixer;
  ResidualSpec around_mixer;
  FeedForwardSpec feed_forward;
  ResidualSpec around_feed_forward;

  // For a layer that is known to have these blocks.
  AttentionSpec& attention() { return std::get<AttentionSpec>(mixer); }
  const AttentionSpec& attention() const { return std::get<AttentionSpec>(mixer); }
  MlpSpec& mlp() { return std::get<MlpSpec>(feed_forward); }

  bool operator==(const LayerSpec&) const = default;
};

}  // namespace longtune
