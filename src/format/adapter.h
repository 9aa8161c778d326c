#pragma once

#include <array>
#include <optional>
#include <set>
#include <string>

#include "format/json.h"
#include "format/safetensors.h"

namespace longtune {

inline constexpr std::string_view adapter_file = "adapter_model.safetensors";
inline constexpr std::string_view adapter_config_file = "adapter_config.json";

inline constexpr std::array<std::string_view, 7> projection_names{
    "q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"};

// The name of a weight's LoRA matrix A or B: "x.weight" gives "x.lora_A.weight".
std::string lora_name(std::string_view weight, char matrix);

// The name in an adapter's file, from that in the model. See `Lora::on_bare_model`.
std::string name_in_adapter(std::string_view name, bool on_bare_model);

struct Lora {
  int64_t rank = 0;
  double alpha = 0;
  double dropout = 0;
  bool rank_stabilized = false;
  std::set<std::string, std::less<>> targets;  // of projection_names, in every layer
  // PEFT wrapped the decoder without its head, as llm2vec does, so the names lack its "model.".
  bool on_bare_model = false;

  double scale() const;
};

// What a PEFT adapter folder says beside its weights.
struct AdapterConfig {
  Lora lora;
  std::string base_model;
  std::string base_revision;
};

// Refuses, by name, everything but plain LoRA on the projections of all layers.
AdapterConfig read_adapter_config(const Path& folder, const StoredTensors& tensors);
void write_adapter_config(const Path& folder, const AdapterConfig& adapter);

}  // namespace longtune
