#pragma once

#include "format/quantized/quantized_config.h"
#include "format/stored_model.h"
#include "front/services.h"
#include "model/architecture.h"
#include "options/settings.h"

namespace longtune {

// How a model's frozen weights lie in memory. A plan depends on it.
struct WeightStorage {
  DType dtype = DType::float32;  // the narrowest type that holds all plain weights exactly
  std::map<std::string, Quantization> quantized = {};  // by the weights' names

  QuantizationRule rule() const;
  bool operator==(const WeightStorage&) const = default;
};

// Which weights are quantized: those that a checkpoint has quantized, or all linear layers if the
// options say so.
class QuantizationChoice {
 public:
  QuantizationChoice() = default;
  // With `merges_adapter` an adapter is added to the weights first, so they cannot keep their
  // codes.
  QuantizationChoice(const ModelSettings& settings, const Fields& model_config,
                     bool merges_adapter);

  // What --load_in_4bit asks for, if it is given.
  const std::optional<FourBitRule>& asked() const { return asked_; }
  const std::optional<QuantizedConfig>& checkpoint() const { return checkpoint_; }

  // Refuses what cannot be done, and says what the user might not expect. `trained_with` is what
  // the adapter records.
  void review(const Settings& settings, bool has_lora,
              const std::optional<FourBitRule>& trained_with, Reporter& reporter) const;

  // What is done to these files as they are loaded.
  std::optional<FourBitRule> rule_for(const StoredTensors& files) const;
  // Without files it goes by what the config claims.
  WeightStorage storage_of(const ModelConfig& config, const StoredTensors* files) const;

 private:
  std::optional<FourBitRule> rule_if(bool has_four_bit_weights) const;

  std::optional<FourBitRule> asked_;
  std::optional<QuantizedConfig> checkpoint_;
  bool merges_adapter_ = false;
};

}  // namespace longtune
