#pragma once

#include "format/safetensors.h"
#include "front/services.h"
#include "options/settings.h"

namespace longtune {

ModelAddress named_model(const ModelSettings& settings);
// The folder or file at this address, or else the hub's copy.
Path locate(Hub& hub, ModelAddress address, Wanted wanted);
// Its folder, if --model_name_or_path names an adapter, as it may in Transformers. A folder that
// also holds a whole model is that model.
std::optional<Path> adapter_named_as_model(const ModelSettings& settings, Hub& hub);

// A lone config.json, under any name, is enough for a plan.
Path config_path(const Path& model, Call call);

// Under this key a config may name its weights' file, in place of the usual ones.
inline constexpr const char* named_weights_key = "transformers_weights";

StoredTensors open_safetensors(const Path& folder, const Json& config);
// These two have pickles converted, where there are no safetensors.
StoredTensors open_model_weights(Hub& hub, const Path& folder, const Json& config);
StoredTensors open_adapter_weights(Hub& hub, const Path& folder);

}  // namespace longtune
