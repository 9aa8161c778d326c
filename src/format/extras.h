#pragma once

#include "format/model_config.h"
#include "format/quantized/quantizer.h"

namespace longtune {

inline constexpr std::string_view extras_file = "longtune.json";
inline constexpr std::string_view llm2vec_file = "llm2vec_config.json";

// How an encoder reads a text.
struct Encoding {
  bool bidirectional = true;
  Pooling pooling = Pooling::mean;
  std::string text_template;               // {} stands for the text; empty if nothing is recorded
  std::optional<int64_t> recorded_length;  // at which llm2vec cuts

  std::string text() const;  // for people
};

// What a model or an adapter folder records that Transformers and PEFT have no field for.
struct Extras {
  std::string rope_scaling;    // JSON, as --rope_scaling gave it; empty for the model's own
  std::string merged_adapter;  // which is part of the model that this adapter was trained on
  std::optional<Encoding> encoding;
  std::string subfolder;  // of the hub repository, where this adapter's model lies
  std::optional<FourBitRule> four_bit = {};  // with which this adapter's model was loaded
};

Extras read_extras(const Path& folder);
// `longest` is the most tokens that llm2vec is to read of a text.
void write_extras(const Path& folder, const Extras& extras, int64_t longest);

}  // namespace longtune
