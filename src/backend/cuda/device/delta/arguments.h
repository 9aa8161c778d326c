#pragma once

// The arguments of the kernels that serve a gated delta rule. backend/delta_rule.h has their
// meaning, and backend/delta_steps.h that of the chunked form's steps and tensors.

#include "backend/cuda/device/arguments.h"

namespace longtune::cuda::fused {

// A team for each run. The team's columns count from `first`, in runs that lie `step` apart.
struct ConvertRuns {
  struct Side {
    Matrix matrix;
    int64_t first, step;
  };

  Runs runs;
  Side out, in;
};

// Each column of these has a thread for every so many rows.

struct Convolution {
  Matrix x, history, weight, positions;
};

struct Convolve {
  static constexpr int64_t rows_a_thread = 32;

  Matrix out;
  Convolution in;
};

struct ConvolveBackward {
  static constexpr int64_t rows_a_thread = 64;

  Matrix d_x, d_history, d_weight, d_out;
  Convolution in;
};

struct DecodeConvolution {
  static constexpr int64_t rows_a_thread = 1;

  Matrix out, slots;
  Convolution in;
};

// In these two, a head counts as one column.

struct DeltaRates {
  static constexpr int64_t rows_a_thread = 1;

  Matrix rates, x, log_scale, bias;
};

struct DeltaRatesBackward {
  static constexpr int64_t rows_a_thread = 8;

  Matrix d_x, d_log_scale, d_bias, d_rates, x, log_scale, bias;
};

// Each head of each token has a block for every warp's width of its values.
struct DecodeDeltaRule {
  Matrix out, states, queries, keys, values, rates, positions, slots;
  int key_dim, value_dim;
};

constexpr int chunk_tokens = 64;
constexpr int largest_key_dim = 256;

struct ChunkColumns {
  Matrix strengths, from_start, to_end;
  int heads;
};

// A thread for each row of the columns.
struct DeltaRuleDecays {
  ChunkColumns columns;
  Matrix decays, rates, positions;
};

// A thread for each pack of `plain`.
struct DeltaRuleStack {
  ChunkColumns columns;
  Matrix plain, from_start, to_end, tokens;
  int head_dim;
};

// A team for each head of `tokens`.
struct DeltaRuleUnstack {
  Runs runs;
  Matrix tokens, stacked;
  int heads;
};

// A block for each matrix.
struct DeltaRuleSolve {
  Matrix solution, inverse, query_scores, key_scores, decays, strengths;
};

// Each head has a block for every strip of its state's columns. Without `from_start`, a state is
// only multiplied by the transitions.
struct DeltaRuleScan {
  static constexpr int strip_columns = 16;

  Matrix last, first, offsets, transitions, from_start;
  int heads, chunks, key_dim, columns;
  float diagonal;
  bool records, is_backward;
};

struct ChunkGradients {
  Matrix strengths, log_from_start, log_to_end;
};

// A team for each row of the stacks.
struct DeltaRuleBackwardRows {
  Runs rows;
  ChunkColumns columns;
  ChunkGradients gradients;
  Matrix d_values, d_queries, d_keys, d_keys_to_end, d_errors, queries, keys, errors;
};

// A block for each matrix. The states and their gradients have one row for each.
struct DeltaRuleBackwardScores {
  ChunkColumns columns;
  ChunkGradients gradients;
  Matrix d_rates, d_query_scores, d_key_scores, d_states, query_scores, key_scores, decays, states;
};

}  // namespace longtune::cuda::fused
