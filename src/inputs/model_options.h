#pragma once

#include "format/adapter.h"
#include "format/extras.h"
#include "format/model_config.h"
#include "options/settings.h"

namespace longtune {

// As PEFT places it, except that a name that reaches nothing is refused.
Lora chosen_lora(const LoraSettings& settings, const ModelConfig& model, const LoraSites& sites);

// An adapter that is trained further keeps its shape and scale, and may change its dropout.
void reconcile(Lora& stored, const LoraSettings& settings, const ModelConfig& model,
               const LoraSites& sites);

// The option's, or else the config's. As TRL does, it refuses one for a dense model.
double balance_coefficient(const ModelSettings& settings, const ModelConfig& model);

// From the options, and where they are left out from what the model has `recorded`. The model's
// `names` choose the default template.
Encoding chosen_encoding(const EncoderSettings& settings, Encoding recorded,
                         std::span<const std::string> names);

// Refuses a bidirectional encoder, and the masking that prepares one, if a layer is a recurrence.
void refuse_looking_ahead(const ModelConfig& model, const Encoding& encoding, bool masks);

}  // namespace longtune
