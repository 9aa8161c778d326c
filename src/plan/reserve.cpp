#include "plan/reserve.h"

#include "backend/flash_limits.h"
#include "objective/next_token.h"

namespace longtune {
namespace {

constexpr int64_t half_bytes = size_of(DType::bfloat16);
constexpr int64_t float_bytes = size_of(DType::float32);

// The backward takes more than the forward: the three gradients, those of keys and values again for
// every query head, and float32 sums for the queries with 128 spare rows a sample.
int64_t flash_attention_bytes(const ModelConfig& model, const Layout& layout) {
  const int64_t tile = layout.tile_tokens;
  if (!layout.learns())
    return tile * (model.query_width() * half_bytes + model.heads * float_bytes);
  const int64_t gradients = tile * (3 * model.query_width() + 2 * model.key_width()) * half_bytes;
  const int64_t padded_rows = tile + 128 * std::min(tile, flash_samples_a_call);
  const int64_t sums_a_head = round_up(model.head_dim, 64) + 2;  // two for the softmax
  return gradients + padded_rows * model.heads * sums_a_head * float_bytes;
}

// A plain kernel holds several float32 copies of its widest tensor at once.
int64_t plain_row_bytes(const Architecture& model, const Layout& layout) {
  constexpr int64_t copies = 14;  // Dropout needs the most, with its int64 words.
  constexpr int64_t copies_of_logits = 4;
  const ModelConfig& config = model.config;
  const int64_t widest = std::max({config.intermediate, config.hidden, config.query_width()});
  const int64_t logits = tokens_scored_at_once(layout, config.vocabulary) * config.vocabulary;
  const int64_t trained =
      std::max(model.layer_table.trained_values(), model.vocabulary_table.trained_values());
  return float_bytes *
         std::max({copies * layout.tile_tokens * widest, copies_of_logits * logits,
                   copies * std::min(trained, chunk_values),
                   layout.learns() ? 0 : 4 * plain_decode_keys * config.query_width()});
}

// Where attention is plain, products are too: they copy their weights, and attention its scores.
int64_t plain_product_bytes(const ModelConfig& model, int64_t tile) {
  const int64_t rows = std::max({model.vocabulary, model.intermediate, model.query_width()});
  return float_bytes * std::max(4 * rows * model.hidden, 6 * model.heads * tile * tile);
}

}  // namespace

Reserve reserve_for(const Architecture& model, const Layout& layout, const Hardware& hardware,
                    int64_t host_arena_bytes) {
  // PyTorch's allocator rounds blocks up, and keeps small ones in segments of their own.
  constexpr int64_t allocator_bytes = 32 << 20;
  const Traits& traits = hardware.traits;
  int64_t temporaries = traits.plain_row_kernels ? plain_row_bytes(model, layout) : 0;
  if (traits.attention == Traits::Attention::flash) {
    temporaries += flash_attention_bytes(model.config, layout);
  } else if (traits.attention == Traits::Attention::plain) {
    temporaries += plain_product_bytes(model.config, layout.tile_tokens);
  }
  if (hardware.is_cpu()) return {temporaries, 0, hardware.host_reserve_bytes + temporaries};
  // The card maps pinned memory, at 8 bytes for a page of 4 KiB.
  const int64_t page_tables = round_up(host_arena_bytes / 512, 2 << 20);
  return {temporaries, hardware.device_reserve_bytes + temporaries + allocator_bytes + page_tables,
          hardware.host_reserve_bytes};
}

}  // namespace longtune
