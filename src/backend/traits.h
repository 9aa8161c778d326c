#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "backend/kernels.h"

namespace longtune {

// The most samples in one call of flash attention. Each adds 128 rows to the float32 sums that the
// backward pass allocates.
inline constexpr int64_t flash_samples_a_call = 32;

// The keys that the plain form of decoding copies at once.
inline constexpr int64_t plain_decode_keys = 512;
// The tokens in a chunk of the delta rule's plain forms, and the states that its decoding copies at
// once.
inline constexpr int64_t plain_delta_chunk = 64;
inline constexpr int64_t plain_decode_states = 8;
// The values of a quantized matrix that the plain forms unpack at once. No row is longer.
inline constexpr int64_t plain_unpacked_values = 1 << 18;

inline constexpr int oldest_capability = 80;  // for bfloat16 too

// From Hopper on, other libraries may be faster than flash attention 2.
inline constexpr int hopper_capability = 90;

inline std::string too_old_text(const std::string& card, int capability) {
  return card + " is an sm" + std::to_string(capability) +
         " card. longtune needs bfloat16 and flash attention, which came with sm80 (A100, A40, RTX "
         "3090).";
}

// The heads of one layer's attention.
struct HeadShape {
  int64_t heads = 0;
  int64_t key_heads = 0;
  int64_t head_dim = 0;
  DType dtype = DType::float32;
  bool has_soft_cap = false;

  bool operator==(const HeadShape&) const = default;
};

HeadShape head_shape_of(const AttentionInputs& block);

// The four kernels that take a tile through a delta rule.
enum class DeltaWork { forward, map, backward, state_backward };

// What a model's kernels are called with, as a rehearsal saw it.
struct KernelShapes {
  std::vector<HeadShape> heads;  // each different one once
  int64_t widest_input = 0;      // of any linear module
  bool has_quantized_weights = false;
  std::optional<DeltaHeads> delta_heads = {};  // the same in all layers that have a delta rule
  // These are 0 without experts.
  int64_t chosen_experts = 0;        // by one token, each of which makes a row
  int64_t widest_expert_row = 0;     // an input or an output
  int64_t expert_matrix_values = 0;  // of one expert's largest matrix
};

// How large the arguments of a step's kernels may get, whatever the length of its samples.
struct StepSizes {
  KernelShapes shapes;
  int64_t tile_tokens = 0;
  bool learns = false;
  int64_t logits = 0;            // in one call of cross_entropy
  int64_t optimized_values = 0;  // in one call of optimize
  int64_t weight_values = 0;     // in one factor of a matmul
};

// One way to compute `attention` and `attention_backward`.
struct AttentionImplementation {
  int64_t head_multiple = 1;
  int64_t largest_head_dim = std::numeric_limits<int64_t>::max();
  std::optional<DType> only_dtype;
  bool takes_soft_cap = false;
  // Whether it runs in MatmulSteps, with its scores in memory. That takes fused kernels.
  bool by_matmuls = false;
  // What one call allocates outside the arenas. Null if it allocates nothing.
  int64_t (*temporary_bytes)(const HeadShape&, const StepSizes&) = nullptr;

  bool supports(const HeadShape& shape) const;
};

extern const AttentionImplementation flash_attention;
extern const AttentionImplementation flash_attention_3;
extern const AttentionImplementation cudnn_attention;
extern const AttentionImplementation matmul_attention;
extern const AttentionImplementation plain_attention;

// A CPU's instructions for products of bfloat16 values.
struct UnitTraits {
  std::string_view name;
  // Over the same processor's float32. These are round figures, so that plans can be repeated.
  double gemm_speedup = 1;
  double attention_speedup = 1;
};

// What a rehearsal must know of the back end that it stands for.
struct Traits {
  // Device memory that the kernels work in, whatever their arguments.
  int64_t workspace_bytes = 0;
  // Whether gemm takes a weight whose type differs from the other factor's.
  bool mixes_types = false;
  // Up to so many tokens, quantized_gemm takes the place of dequantize and gemm. For a GPU this is
  // an estimate of where they break even.
  int64_t quantized_gemm_tokens = 8;
  // Whether these run in their plain form, as PyTorch operators that allocate temporaries.
  bool plain_row_kernels = false;
  bool plain_matmuls = false;
  // A layer's attention runs on the first of these that supports its heads.
  std::vector<AttentionImplementation> attention;
  // Whether cuDNN or FlashAttention-3 may take its place. That is settled after planning, so the
  // reserve has room for both.
  bool faster_attention = false;
  // Whether lone_attention is fused, unless the row kernels are plain.
  bool fuses_lone_attention = false;
  std::optional<UnitTraits> bfloat16_unit;
  // The scratch that a delta rule's kernels of one direction are given, for at most so many tokens.
  std::function<int64_t(const DeltaHeads&, int64_t tokens, Direction)> delta_scratch_values =
      [](const DeltaHeads& /*heads*/, int64_t /*tokens*/, Direction /*direction*/) { return 0; };
  // Whether they run in DeltaSteps, with a chunk's matrices in memory, and not as one kernel each.
  bool delta_rule_by_matmuls = false;

  // Null if none supports the heads. If any row kernel is plain, attention by matmuls may be too.
  const AttentionImplementation* attention_for(const HeadShape& shape) const;

  // The most that the kernels of a step allocate outside the arenas at any time.
  int64_t temporary_bytes(const StepSizes& step) const;
};

inline constexpr int64_t cuda_workspace_bytes = (1 << 20) + 512;

// Those of a GPU whose row kernels are all fused.
Traits cuda_traits(int capability = oldest_capability);

}  // namespace longtune
