#pragma once

#include <map>

#include "core/file.h"
#include "format/model_config.h"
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

StoredTensors open_safetensors(const Path& folder, const Json& config, const ModelConfig& model);
// These two have pickled weights converted if there are no safetensors.
StoredTensors open_model_weights(Hub& hub, const Path& folder, const Json& config,
                                 const ModelConfig& model);
StoredTensors open_adapter_weights(Hub& hub, const Path& folder);

// For a message about tensors or fields: the first few names, and how many more there are.
std::string some_of(const std::vector<std::string>& names);

// Small files that are saved with a result. They are held in memory from the start, since their
// folder may be moved, emptied or overwritten while a run trains.
class KeptFiles {
 public:
  // Reads those of the folder's files and subfolders that `wanted` chooses.
  void keep(const Path& folder, bool (*wanted)(const Path&));
  // The copies are plain writable files, even where the originals are links into the hub's cache.
  void write(const Path& folder) const;

 private:
  std::map<Path, std::string> texts_;  // by their paths within the folder
};

}  // namespace longtune
