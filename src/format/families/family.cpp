#include "format/families/family.h"

#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "format/families/hybrids/unsupported.h"
#include "format/multimodal.h"

namespace longtune {
namespace families {

extern const Family gemma2, gemma3_text, gemma4_text, gemma4_unified_text, gpt_oss, granite,
    granitemoe, llama, ministral, ministral3, mistral, mixtral, olmo2, olmo3, phi3, qwen, qwen2,
    qwen2_moe, qwen3, qwen3_5_moe_text, qwen3_5_text, qwen3_moe, qwen3_next, smollm3;
constexpr std::array all{&gemma2,       &gemma3_text, &gemma4_text, &gemma4_unified_text,
                         &gpt_oss,      &granite,     &granitemoe,  &llama,
                         &ministral,    &ministral3,  &mistral,     &mixtral,
                         &olmo2,        &olmo3,       &phi3,        &qwen,
                         &qwen2,        &qwen2_moe,   &qwen3,       &qwen3_5_moe_text,
                         &qwen3_5_text, &qwen3_moe,   &qwen3_next,  &smollm3};

}  // namespace families

bool Family::carries(std::string_view tensor) const {
  return std::ranges::any_of(carried_prefixes,
                             [&](std::string_view prefix) { return tensor.starts_with(prefix); });
}

StoredTensors Family::view(const StoredTensors& files) const {
  return from_disk == nullptr ? files : files.viewed_as(from_disk);
}

StoredTensors Family::create_file(const Path& path, std::vector<StoredTensor> tensors,
                                  const Naming& naming, const Arrangements& arrangements) const {
  // A reader that maps the file needs each tensor to begin at a multiple of its values' size. The
  // format has no padding, so with several types only the order can see to that.
  const auto is_odd = [&](const StoredTensor& tensor) {
    return tensor.carried || tensor.dtype != tensors.front().dtype;
  };
  if (std::ranges::any_of(tensors, is_odd)) {
    std::ranges::stable_sort(tensors, std::greater{}, [](const StoredTensor& tensor) {
      return std::gcd(tensor.size_in_bytes(), size_of(DType::float64));
    });
  }
  return view(StoredTensors::create(path, to_disk == nullptr ? tensors : to_disk(tensors), naming,
                                    arrangements));
}

const Family& family_of(const Fields& config) {
  const std::string type = config.text("model_type");
  std::vector<std::string_view> names;
  for (const Family* family : families::all) {
    if (family->model_type == type) return *family;
    names.push_back(family->model_type);
  }
  families::refuse_known_architecture(config);
  for (const Multimodal& kind : multimodal_types()) names.push_back(kind.model_type);
  std::ranges::sort(names);
  config.reject("model_type", fmt::format("the families supported are {}", fmt::join(names, ", ")));
}

}  // namespace longtune
