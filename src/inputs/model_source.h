#pragma once

#include <memory>

#include "format/extras.h"
#include "format/stored_model.h"
#include "front/services.h"
#include "inputs/adapter_files.h"
#include "inputs/companion_files.h"
#include "inputs/vocabulary_change.h"
#include "inputs/weight_storage.h"
#include "model/architecture.h"

namespace longtune {

// The model that a command starts from, with the adapter that it has or gets, and all that is saved
// beside their weights.
class ModelSource {
 public:
  ModelSource(const Settings& settings, const Services& services);
  // From a config alone, with no files. That is enough for a plan.
  ModelSource(const Settings& settings, const Services& services, const Json& config);

  const Architecture& model() const { return *model_; }
  const Json& config() const { return *config_; }  // with what the options change in place
  Json generation_config() const;                  // empty without one
  const Path& tokenizer_folder() const { return companions_.tokenizer_folder(); }
  // Of the tokenizer's files as they were when the command began.
  uint64_t tokenizer_fingerprint() const { return tokenizer_fingerprint_; }
  // The generation config's stop tokens, or else the model config's.
  std::vector<int32_t> stop_tokens() const { return companions_.stop_tokens(*config_); }
  // Makes the saved model stop at these tokens too, since its training data ends answers with them.
  void learn_to_stop_at(std::span<const int32_t> tokens) {
    companions_.add_stop_tokens(tokens, *config_, services_.reporter);
  }
  bool is_a_lone_config() const { return is_a_lone_config_; }
  const std::optional<Encoding>& encoding() const { return extras_.encoding; }
  // What is trained, in words.
  std::string method() const;
  // The folders that are read, and so must not be written. Any that no longer exist are left out.
  std::vector<Path> folders() const;

  // It goes by the weight files if they are on the disk, and else by what the config claims.
  const WeightStorage& storage() const { return storage_; }
  // What it would be with --load_in_4bit.
  WeightStorage storage_in_four_bits() const {
    return quantization_.in_four_bits(model().config, storage_);
  }
  // Whether the weights are quantized, or were when the adapter was trained.
  bool involves_quantization() const;
  // At most what a saved file holds beside its trained values: an adapter's further copies of the
  // ends, or the tensors that a model carries.
  int64_t bytes_saved_along() const;

  // Downloads the weights if need be, and checks their names and shapes.
  StoredModel open_model();
  std::optional<StoredTensors> open_adapter() const;

  // For self-play, whose stages read the model again. The weights' files stay open from now on.
  void hold_model();
  // The source for a stage's settings. It reuses whatever they have in common with this one's.
  ModelSource for_stage(const Settings& settings) const;

  // These write all files of a model's or an adapter's folder except the weights. They read no
  // file, so the folders that the run began with may be gone.
  void describe_model(const Path& folder, DType dtype) const;
  void describe_adapter(const Path& folder) const;

 private:
  void find_adapter(const Settings& settings);
  void read_adapter(const Path& folder);
  void find_merged_adapter(const Settings& settings);
  ModelAddress base_model() const;
  void set_base_model(ModelAddress address);
  Path find_model(const Settings& settings);
  ModelConfig read_config(const Path& path, const Settings& settings);
  void settle_tying(ModelConfig& model) const;
  void fit_adapters(const ModelConfig& model, const Settings& settings);
  void fit_vocabulary(ModelConfig& model, const Settings& settings);
  std::optional<StoredAdapter> frozen_ends() const;
  void choose_encoding(const ModelConfig& config, const Settings& settings);
  void choose_storage(const ModelConfig& config, const Settings& settings);
  void look_at_weight_files(const ModelConfig& config);
  WeightStorage storage_of(const ModelConfig& config, const StoredTensors* files) const;
  StoredTensors viewed(const StoredTensors& files, const Architecture& model,
                       std::vector<std::string>& left_out) const;
  void build_model(const ModelConfig& config);
  void warn(const std::string& text) const;

  Services services_;
  bool merges_ = false;
  std::optional<std::string> named_model_;  // as the options have them
  std::optional<std::string> named_adapter_;
  std::optional<AdapterFiles> adapter_files_;
  AdapterConfig adapter_;
  std::optional<AdapterFiles> merged_files_;
  Lora merged_lora_;
  EndsShape stored_ends_;
  EndsShape merged_ends_;
  std::vector<std::string> special_tokens_;
  bool learns_tokens_ = false;
  Extras extras_;
  int64_t longest_text_ = 0;
  Path folder_;
  QuantizationChoice quantization_;
  WeightStorage storage_;
  int64_t carried_bytes_ = 0;  // as far as the files are known
  bool adapter_was_quantized_ = false;
  std::optional<StoredModel> held_;
  uint64_t held_fingerprint_ = 0;
  bool is_a_lone_config_ = false;
  uint64_t tokenizer_fingerprint_ = 0;
  CompanionFiles companions_;
  std::shared_ptr<Json> config_;
  std::optional<Architecture> model_;
};

}  // namespace longtune
