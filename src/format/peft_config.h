#pragma once

#include <memory>

#include "format/adapter.h"
#include "format/json.h"
#include "format/safetensors.h"

namespace longtune {

// An adapter_config.json that has been read. Whatever it asks for beyond plain LoRA on the layers'
// projections, and what `BesideLora` describes, is refused by name.
class PeftConfig {
 public:
  explicit PeftConfig(const Path& folder);

  std::string base_model() const { return fields().text("base_model_name_or_path", ""); }
  std::string base_revision() const { return fields().text("revision", ""); }

  // Refuses tensors that PEFT would leave out, and adds what the user should know to `warnings`.
  Lora lora_on(const LoraSites& sites, const StoredTensors& tensors,
               std::vector<std::string>& warnings) const;
  // `lora_on` leaves `Lora::beside` empty, because that depends on the adapters beneath this one.
  Fields fields() const { return {*json_, path_.string()}; }

  Naming naming = {};  // of the modules, in the class that PEFT had wrapped

 private:
  Path path_;
  std::shared_ptr<const Json> json_;
};

}  // namespace longtune
