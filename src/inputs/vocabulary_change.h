#pragma once

#include "format/model_config.h"
#include "format/peft_config.h"
#include "format/stored_model.h"
#include "front/services.h"
#include "options/settings.h"

namespace longtune {

// What adapters and added tokens can change about a model's embedding and head.
struct EndsShape {
  int64_t vocabulary = 0;
  bool tied = false;

  static EndsShape of(const ModelConfig& model) {
    return {model.vocabulary, model.tied_embeddings};
  }
  ModelConfig applied_to(ModelConfig model) const;
  // Writes into a config.json what differs from the shape that it had `before`.
  void write(Json& config, EndsShape before) const;
};

// Takes a model through what resizes or unties its ends, in the order of the calls. On the way it
// fills in what each adapter trains beside LoRA.
class VocabularyChange {
 public:
  // Without a `tokenizer` folder, the model is only a config.
  VocabularyChange(const ModelConfig& model, const Settings& settings, const Services& services,
                   std::optional<Path> tokenizer);

  EndsShape shape() const { return shape_; }
  bool adds_tokens() const { return !added_.empty(); }

  void follow(Lora& lora, const PeftConfig& config, const StoredTensors& tensors);
  // After those, one of these three says what is trained.
  void train_fully() { add_tokens(); }
  void start(Lora& lora);
  // Refuses options that ask for more than the adapter, which has been followed, trains.
  void go_on_with(const Lora& lora);

 private:
  std::optional<AddedTokens> ask_tokenizer() const;
  // Says so, or refuses an adapter that seems to be another model's.
  void explain_resizing(const StoredAdapter& adapter, int64_t before) const;
  void refuse_resizing_per_layer_embeddings(int64_t vocabulary, const std::string& cause) const;
  void grow_for_rows(const BesideLora& beside);
  void add_tokens();
  BesideLora asked_for(const Lora& lora, bool tied) const;

  const Settings& settings_;
  const Services& services_;
  std::optional<Path> tokenizer_;
  std::vector<std::string> whole_modules_;
  ModelConfig model_;
  EndsShape shape_;
  bool was_tied_ = false;  // beneath the last adapter that was followed
  std::vector<int32_t> added_;
};

// The files of a model whose ends were tied, with the embedding under the head's name too.
StoredTensors with_own_head(const StoredTensors& files);

// Makes a saved model's config.json name the stop tokens of the generation config beside it.
void copy_stop_tokens(const Path& folder);

}  // namespace longtune
