#pragma once

#include <array>

#include "format/safetensors.h"
#include "longtune/run.h"
#include "options/options.h"

namespace longtune {

// A model or an adapter: a path, or else a name on the hub.
struct ModelAddress {
  std::string name;
  std::string revision;
  std::string subfolder;

  bool is_local() const;
};

// `description` is the configs and the tokenizer. The other two add their weights.
enum class Wanted { description, model, adapter };
inline constexpr std::array<std::string_view, 3> wanted_names{"description", "model", "adapter"};

// A front that is also this can download part of a repository. Any other is asked for all of it.
class Hub {
 public:
  virtual ~Hub() = default;
  // The folder that holds the files, which is the subfolder if the address has one.
  virtual Path fetch(const ModelAddress& address, Wanted wanted) = 0;
  // Downloads none of them. The description has been fetched.
  virtual bool has_model_weights(const ModelAddress& address) = 0;
  // Transformers chooses a tokenizer's class by it, and an adapter's folder does not give it.
  virtual void set_model_type(std::string_view name) = 0;
};

ModelAddress named_model(const Options& options);
// The folder or file at this address, or else the hub's copy.
Path locate(Front& front, ModelAddress address, Wanted wanted);
// Its folder, if --model_name_or_path names an adapter, as it may in Transformers. A folder that
// also holds a whole model is that model.
std::optional<Path> adapter_named_as_model(const Options& options, Front& front);

// A lone config.json, under any name, is enough for a plan.
Path config_path(const Path& model, Call call);

// Under this key a config may name its weights' file, in place of the usual ones.
inline constexpr const char* named_weights_key = "transformers_weights";

StoredTensors open_safetensors(const Path& folder, const Json& config);
// These two have pickles converted, where there are no safetensors.
StoredTensors open_model_weights(Front& front, const Path& folder, const Json& config);
StoredTensors open_adapter_weights(Front& front, const Path& folder);

}  // namespace longtune
