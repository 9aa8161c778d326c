#include "format/families/family.h"

#include <algorithm>

#include "core/error.h"

namespace longtune {
namespace families {

extern const Family gemma2, gemma3_text, gemma4_text, gemma4_unified_text, granite, llama,
    ministral, ministral3, mistral, olmo2, olmo3, phi3, qwen, qwen2, qwen3, smollm3;
constexpr std::array all{&gemma2,  &gemma3_text, &gemma4_text, &gemma4_unified_text,
                         &granite, &llama,       &ministral,   &ministral3,
                         &mistral, &olmo2,       &olmo3,       &phi3,
                         &qwen,    &qwen2,       &qwen3,       &smollm3};

}  // namespace families

bool Family::carries(std::string_view tensor) const {
  return std::ranges::any_of(carried_prefixes,
                             [&](std::string_view prefix) { return tensor.starts_with(prefix); });
}

StoredTensors Family::view(const StoredTensors& files) const {
  return from_disk == nullptr ? files : files.viewed_as(from_disk);
}

StoredTensors Family::create_file(const Path& path,
                                  const std::vector<StoredTensor>& tensors) const {
  return view(StoredTensors::create(path, to_disk == nullptr ? tensors : to_disk(tensors)));
}

const Family& family_of(const Fields& config) {
  const std::string type = config.text("model_type");
  std::vector<std::string_view> names;
  for (const Family* family : families::all) {
    if (family->model_type == type) return *family;
    names.push_back(family->model_type);
  }
  config.reject("model_type", fmt::format("the families supported are {}", fmt::join(names, ", ")));
}

}  // namespace longtune
