#include "inputs/model_files.h"

#include <fstream>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/text.h"
#include "format/adapter.h"
#include "format/multimodal.h"

namespace longtune {
namespace {

constexpr std::string_view adapter_pickle = "adapter_model.bin";

bool has_safetensors(const Path& folder) {
  return exists(folder / model_file) || exists(folder / model_index_file);
}

bool has_pickles(const Path& folder) {
  return exists(folder / "pytorch_model.bin") || exists(folder / "pytorch_model.bin.index.json");
}

bool is_for_llama_cpp(const Path& path) {
  const std::string name = path.filename().string();
  if (name.ends_with(".gguf") || name.ends_with(".ggml") ||
      (name.starts_with("ggml") && name.ends_with(".bin")))
    return true;
  std::string magic(4, '\0');
  std::error_code unreachable;
  if (is_regular_file(path, unreachable)) std::ifstream{path}.read(magic.data(), 4);
  return magic == "GGUF" || magic == "lmgg" || magic == "fmgg" || magic == "tjgg";
}

// `model` is such a file, or a folder that has no weights in another format.
void refuse_llama_cpp(const Path& model) {
  std::error_code unreachable;
  std::vector<Path> files{std::filesystem::directory_iterator{model, unreachable}, {}};
  files.push_back(model);
  const auto found = std::ranges::find_if(files, is_for_llama_cpp);
  if (found == files.end()) return;
  refuse(
      "{} is a ggml or GGUF file, which is made for inference with llama.cpp and is usually "
      "quantized. Name the Hugging Face model that it was converted from.",
      found->string());
}

// The subfolder as the hub writes it: with no dots, and no slash at either end.
std::string plain_subfolder(const std::string& subfolder) {
  Path plain;
  for (const Path& part : Path{subfolder}) {
    if (part == "/" || part == "..")
      refuse("--subfolder {} must lie inside the model's repository.", shown(subfolder));
    if (!part.empty() && part != ".") plain /= part;
  }
  return plain.string();
}

bool holds_a_model(Hub& hub, const ModelAddress& address, const Path& folder) {
  if (!exists(folder / config_file)) return false;
  if (!address.is_local()) {
    if (const std::optional<bool> known = hub.has_model_weights(address)) return *known;
  }
  const Path whole = locate(hub, address, Wanted::model);
  return has_safetensors(whole) || has_pickles(whole);
}

}  // namespace

ModelAddress named_model(const ModelSettings& settings) {
  return {.name = settings.name.value_or(""),
          .revision = settings.revision.value_or(""),
          .subfolder = plain_subfolder(settings.subfolder.value_or(""))};
}

Path locate(Hub& hub, ModelAddress address, Wanted wanted) {
  if (is_for_llama_cpp(address.name)) refuse_llama_cpp(address.name);
  address.subfolder = plain_subfolder(address.subfolder);
  return address.is_local() ? address.folder_in(address.name) : hub.fetch(address, wanted);
}

std::optional<Path> adapter_named_as_model(const ModelSettings& settings, Hub& hub) {
  if (settings.adapter || !settings.name) return {};
  const ModelAddress address = named_model(settings);
  const Path folder = locate(hub, address, Wanted::description);
  if (!exists(folder / adapter_config_file) || holds_a_model(hub, address, folder)) return {};
  return locate(hub, address, Wanted::adapter);
}

Path config_path(const Path& model, Call call) {
  if (is_directory(model)) {
    if (!exists(model / config_file) && exists(model / adapter_config_file)) {
      refuse(
          "{} is an adapter, and cannot be the base model of another. Turn it into a model with "
          "longtune merge --adapter, or name its own base model.",
          model.string());
    }
    if (!exists(model / config_file)) refuse_llama_cpp(model);
    return model / config_file;
  }
  if (model.extension() != ".json" || !call.plans) {
    refuse(
        "--model_name_or_path {} is a file. Name a folder with config.json and its "
        "weights, or a model on the hub.",
        model.string());
  }
  return model;
}

StoredTensors open_safetensors(const Path& folder, const Json& config, const ModelConfig& model) {
  const Fields fields{config, (folder / config_file).string()};
  if (!fields.has(named_weights_key)) return StoredTensors::of_model(folder, carried_by(model));
  const std::string name = fields.text(named_weights_key);
  if (!stays_inside(name))
    fields.reject(named_weights_key, "it must lie inside the model's folder");
  return name.ends_with(".index.json")
             ? StoredTensors::of_index(folder / name, folder, carried_by(model))
             : StoredTensors::of_file(folder / name, carried_by(model));
}

StoredTensors open_model_weights(Hub& hub, const Path& folder, const Json& config,
                                 const ModelConfig& model) {
  if (config.value(named_weights_key, Json{}).is_null() && !has_safetensors(folder)) {
    if (has_pickles(folder))
      return StoredTensors::of_model(hub.convert_weights(folder), carried_by(model));
    refuse_llama_cpp(folder);
  }
  return open_safetensors(folder, config, model);
}

StoredTensors open_adapter_weights(Hub& hub, const Path& folder) {
  const bool is_pickled = !exists(folder / adapter_file) && exists(folder / adapter_pickle);
  StoredTensors tensors =
      is_pickled ? StoredTensors::of_model(hub.convert_weights(folder / adapter_pickle))
                 : StoredTensors::of_file(folder / adapter_file);
  for (const auto& [name, tensor] : tensors.all()) {
    if (is_floating(tensor.dtype)) continue;
    refuse("{}: {} is {}, but an adapter's weights cannot be quantized.", tensors.source().string(),
           name, name_of(tensor.dtype));
  }
  return tensors;
}

std::string some_of(const std::vector<std::string>& names) {
  constexpr int64_t most = 12;
  const int64_t count = std::min<int64_t>(std::ssize(names), most);
  const int64_t others = std::ssize(names) - count;
  return fmt::format("{}{}", fmt::join(names.begin(), names.begin() + count, ", "),
                     others > 0 ? fmt::format(" and {} more", grouped(others)) : "");
}

void KeptFiles::keep(const Path& folder, bool (*wanted)(const Path&)) {
  const auto keep_file = [&](const Path& file) {
    if (is_regular_file(file)) texts_[file.lexically_relative(folder)] = read_text(file);
  };
  for (const Path& entry : std::filesystem::directory_iterator{folder}) {
    if (!wanted(entry)) continue;
    keep_file(entry);
    if (!is_directory(entry)) continue;
    for (const Path& file : std::filesystem::directory_iterator{entry}) keep_file(file);
  }
}

void KeptFiles::write(const Path& folder) const {
  for (const auto& [path, text] : texts_) {
    if (path.has_parent_path()) create_directory(folder / path.parent_path());
    write_text(folder / path, text);
  }
}

}  // namespace longtune
