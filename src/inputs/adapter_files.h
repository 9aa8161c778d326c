#pragma once

#include "format/model_config.h"
#include "format/peft_config.h"
#include "front/services.h"

namespace longtune {

// An adapter's folder that has been opened.
class AdapterFiles {
 public:
  AdapterFiles(Hub& hub, const Path& path);

  // Gives `tensors` the engine's names, whichever class of the model PEFT had wrapped, and leaves
  // out those of modules that the text model does not use. If one of those was trained, a command
  // that `saves` would lose it, and is refused. Adds what the user should know to `warnings`.
  Lora lora_on(const ModelConfig& model, const LoraSites& sites, bool saves,
               std::vector<std::string>& warnings);

  Path folder;
  PeftConfig config;
  StoredTensors tensors;

 private:
  StoredTensors on_disk_;
};

}  // namespace longtune
