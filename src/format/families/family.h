#pragma once

#include <span>

#include "format/model_config.h"
#include "format/safetensors.h"
#include "format/views/expert_files.h"

namespace longtune {

// All that is particular to one model_type. Each family is one file in this folder, and is listed
// in family.cpp. Inside the engine, every family's weights have the names of a ...ForCausalLM.
struct Family {
  std::string_view model_type;
  // Of its classes in Transformers. Empty for a family that only the model's own code runs.
  std::string_view class_prefix = {};
  ModelConfig (*read_config)(const Fields& config) = nullptr;
  // What --rope_scaling makes of a config. Null where Transformers takes no other scaling.
  Json (*with_scaling)(const Fields& config, const Fields& asked) = with_rotary_scaling;
  std::string_view dropout_key = {};  // of any dropout outside attention
  std::string_view noise_key = {};    // of any other noise in training

  // For a family whose files name or group the tensors differently. The first gives views of a
  // stored tensor under the engine's names, and the second the header of a new file.
  std::vector<StoredTensor> (*from_disk)(const StoredTensor& tensor) = nullptr;
  std::vector<StoredTensor> (*to_disk)(const std::vector<StoredTensor>& tensors) = nullptr;
  // The original layout of its experts, if that differs from the one in Transformers' memory.
  ExpertFiles expert_files = {};
  // Outside the engine, each expert's matrices are [inputs, outputs], and the outputs of gate and
  // up alternate.
  bool transposes_experts = false;
  // How the names begin of tensors that are never loaded, and are saved again as they came, such as
  // those of a vision tower.
  std::span<const std::string_view> carried_prefixes = {};
  // Its text class loads a multimodal checkpoint, and saves the text model under the names that it
  // had there.
  bool may_keep_multimodal_names = false;
  // Its configs name only the end of a text, and leave the end of a turn to the tokenizer.
  bool stops_at_tokenizers_end = false;

  bool carries(std::string_view tensor) const;
  bool is_in_transformers() const { return !class_prefix.empty(); }

  // A model's files, under the engine's names.
  StoredTensors view(const StoredTensors& files) const;
  // Writes the header of a new model file, as StoredTensors::create does, and returns its view.
  StoredTensors create_file(const Path& path, std::vector<StoredTensor> tensors,
                            const Naming& naming, const Arrangements& arrangements) const;
};

// Of a text model. Refuses a model_type that is not supported.
const Family& family_of(const Fields& config);

}  // namespace longtune
