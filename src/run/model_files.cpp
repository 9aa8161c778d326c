#include "run/model_files.h"

#include <fstream>

#include "core/error.h"
#include "format/adapter.h"
#include "format/model_config.h"

namespace longtune {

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

Path locate(Front& front, const std::string& name, const std::string& revision,
            Front::Files files) {
  std::error_code unreachable;
  if (std::filesystem::exists(name, unreachable)) return name;
  return front.download(name, revision, files);
}

Path config_path(const Path& model, Call call) {
  if (is_directory(model)) {
    if (!exists(model / config_file) && exists(model / adapter_config_file)) {
      refuse("{} is an adapter, not a model. Give it as --adapter.", model.string());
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

}  // namespace longtune
