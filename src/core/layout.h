#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <limits>
#include <string_view>

#include "core/tensor.h"

namespace longtune {

// The longest packed sequence, since positions are int32.
inline constexpr int64_t most_tokens = std::numeric_limits<int32_t>::max();

// Gradient checkpointing: what a layer keeps for the backward pass. The rest is recomputed.
enum class Keep {
  all,        // every result of a matmul
  attention,  // its input, and attention's output and log-sum-exp
  input,
  nothing,  // There is no backward pass.
};
inline constexpr std::array<std::string_view, 4> keep_names{"all", "attention", "input", "nothing"};

// Where a buffer lives while no kernel is using it, nearest first.
using Home = Space;
inline constexpr std::array<std::string_view, 3> home_names{"device", "host", "disk"};

struct Homes {
  Home weights = Home::device;
  Home gradients = Home::device;
  Home optimizer = Home::device;    // moments, and master weights in mixed precision
  Home activations = Home::device;  // what layers keep for the backward pass
  Home attention = Home::device;    // the working set of the current layer

  Home farthest() const {
    return std::max({weights, gradients, optimizer, activations, attention});
  }
  bool operator==(const Homes&) const = default;
};

// How many devices divide each kind of work between them. The product is the number of devices.
struct Mesh {
  int64_t data = 1;      // the packed sequences of a step
  int64_t context = 1;   // the tokens of a packed sequence
  int64_t tensor = 1;    // the heads, the MLP's width and the vocabulary
  int64_t pipeline = 1;  // the layers; only in generation

  int64_t devices() const { return data * context * tensor * pipeline; }
  bool operator==(const Mesh&) const = default;
};

// How a job is laid out in memory. It decides speed and size, and never the answer.
struct Layout {
  int64_t tile_tokens = 0;      // the most that row-wise work and an attention block take at once
  int64_t sequence_tokens = 0;  // of a packed sequence, or of the cache in generation
  Keep keep = Keep::all;
  Homes homes;
  Mesh mesh;
  int64_t query_tiles = 1;  // how many stay on the device while the keys stream past
  // This many of the last layers are not offloaded, whatever `homes` says.
  int64_t resident_layers = 0;
  // This many layers are whole on every data- and context-parallel rank's device. If any is, so are
  // the embedding, the final norm and the head.
  int64_t replicated_layers = 0;
  // Whether the layers' frozen weights are also kept packed for a CPU's bfloat16 unit.
  bool packs_weights = false;
  // In generation, sliding-window layers cache one window for each of at most this many sequences.
  // Shorter sequences take less, so there is room for more of those. Recurrent layers have a state
  // for exactly so many. A job with rounds has a cache for so many of its longest sequences.
  int64_t cached_windows = most_tokens;

  bool learns() const { return keep != Keep::nothing; }
  // A step of generation is one tile, which has at least one token of each sequence.
  int64_t cached_sequences() const { return std::min(cached_windows, tile_tokens); }

  // A chunk is the tiles of keys that travel together. On a ring it is a pair from two zigzag
  // rounds, of which every rank's queries see equally much.
  int64_t key_chunk_tiles() const { return mesh.context > 1 ? 2 : 1; }
  int64_t group_tiles() const { return round_up(query_tiles, key_chunk_tiles()); }

  // The most tokens that one rank has of a packed sequence, a key chunk and a group of queries.
  int64_t held_tokens() const { return divide_up(sequence_tokens, mesh.context); }
  int64_t key_chunk_tokens() const {
    return std::min(key_chunk_tiles() * tile_tokens, held_tokens());
  }
  int64_t group_tokens() const { return std::min(group_tiles() * tile_tokens, held_tokens()); }

  bool operator==(const Layout&) const = default;
};

struct Precision {
  DType narrow = DType::float32;  // activations, and trained weights as kernels read them
  DType frozen = DType::float32;  // weights that are not trained
  DType wide = DType::float32;    // master weights, moments, sums of gradients, logits
};

}  // namespace longtune
