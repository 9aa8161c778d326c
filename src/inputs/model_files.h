#pragma once

#include "format/safetensors.h"
#include "front/services.h"
#include "options/settings.h"

namespace longtune {

ModelAddress named_model(const ModelSettings& settings);
// The folder or file at this address, or else the hub's copy.
Path locate(Hub& hub, ModelAddress address, Wanted wanted);
// The adapter's folder, if --model_name_or_path names an adapter, as Transformers allows. A folder
// that also holds a whole model counts as that model.
std::optional<Path> adapter_named_as_model(const ModelSettings& settings, Hub& hub);

// The model's config. For a plan, `model` may be just that file, under any name that ends in .json.
Path config_path(const Path& model, Call call);

// Under this key a config may name its weights' file, in place of the usual ones.
inline constexpr const char* named_weights_key = "transformers_weights";

StoredTensors open_safetensors(const Path& folder, const Json& config);
// These two have pickled weights converted if there are no safetensors.
StoredTensors open_model_weights(Hub& hub, const Path& folder, const Json& config);
StoredTensors open_adapter_weights(Hub& hub, const Path& folder);

}  // namespace longtune
