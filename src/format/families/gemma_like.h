#pragma once

#include "format/families/llama_like.h"

// What the generations of Gemma have in common.
namespace longtune::families {

// Those of `Defaults` in which the generations differ.
struct GemmaDefaults {
  int64_t vocabulary = 0;
  int64_t layers = 26;
  int64_t positions = 0;
  double norm_offset = 1;
  std::vector<std::string_view> own_keys = {};
};

// Llama with a scaled embedding, GELU, and a norm after each block as well as before it. It has no
// windows, rotary embeddings or soft caps yet.
ModelConfig read_gemma_like(const Fields& config, const GemmaDefaults& defaults);

// Scales attention's scores by the key query_pre_attn_scalar, in place of the size of a head.
void read_query_scalar(ModelConfig& model, const Fields& config);
// 0 for none, which is what a null means.
double read_soft_cap(const Fields& config, const char* key, double if_absent = 0);

}  // namespace longtune::families
