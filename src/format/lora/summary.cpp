#include "format/lora/summary.h"

#include <algorithm>

#include "core/error.h"
#include "core/text.h"

namespace longtune {
namespace {

enum class ModelPart {
  attention,
  linear_attention,
  routers,
  routed_experts,
  shared_experts,
  dense,
  others
};
constexpr std::array<std::string_view, 7> model_part_names{"attention",
                                                           "linear attention",
                                                           "the routers",
                                                           "the routed experts",
                                                           "the shared experts",
                                                           "the dense MLPs",
                                                           "the per-layer embeddings"};

ModelPart model_part_of(const std::string& module, const ModelConfig& model) {
  const std::string_view name = name_in_layer(module);
  if (name.starts_with("per_layer") || name == module) return ModelPart::others;
  if (name.starts_with("self_attn")) return ModelPart::attention;
  if (name.starts_with("linear_attn")) return ModelPart::linear_attention;
  if (is_of_experts(module)) return ModelPart::routed_experts;
  const ExpertsSpec* experts = model.layers[*layer_of(module)].experts();
  if (experts == nullptr) return ModelPart::dense;
  const bool routes =
      fmt::format("{}.", name).starts_with(fmt::format("{}.", experts->router.name));
  return routes ? ModelPart::routers : ModelPart::shared_experts;
}

// "a, b and c"
std::string listed(std::span<const std::string> items) {
  if (items.size() == 1) return items.front();
  return fmt::format("{} and {}", fmt::join(items.first(items.size() - 1), ", "), items.back());
}

// "rank 16 on q_proj, v_proj", for the modules of one part. Empty if none is adapted.
std::string ranks_text(const std::vector<std::string>& modules, const Lora& lora) {
  std::map<int64_t, std::vector<std::string>, std::greater<>> names_by_rank;
  for (const std::string& module : modules) {
    const int64_t rank = lora.size_in(module).rank;
    if (rank == 0) continue;
    int64_t layers = 0;
    int64_t alike = 0;
    for (const std::string& other : modules) {
      if (projection_of(other) != projection_of(module)) continue;
      ++layers;
      if (lora.size_in(other).rank == rank) ++alike;
    }
    std::string name = module.substr(module.rfind('.') + 1);
    if (alike < layers) name += fmt::format(" in {} of {}", alike, counted(layers, "layer"));
    std::vector<std::string>& names = names_by_rank[rank];
    if (std::ranges::count(names, name) == 0) names.push_back(name);
  }
  std::vector<std::string> texts;
  texts.reserve(names_by_rank.size());
  for (const auto& [rank, names] : names_by_rank)
    texts.push_back(fmt::format("rank {} on {}", rank, fmt::join(names, ", ")));
  return fmt::format("{}", fmt::join(texts, "; "));
}

}  // namespace

bool deserves_lora_summary(const ModelConfig& model) {
  return model.experts() != nullptr || model.recurrent_layers() > 0;
}

std::string lora_summary(const Lora& lora, const LoraSites& sites, const ModelConfig& model,
                         bool learns) {
  std::map<ModelPart, std::vector<std::string>> parts;
  for (const std::string& module : sites.modules)
    parts[model_part_of(module, model)].push_back(module);
  std::vector<std::string> adapted;
  std::vector<std::string> left_out;
  for (const auto& [part, modules] : parts) {
    const std::string_view name = name_in(model_part_names, part);
    if (const std::string ranks = ranks_text(modules, lora); ranks.empty()) {
      left_out.emplace_back(name);
    } else {
      adapted.push_back(fmt::format("{} ({})", name, ranks));
    }
  }
  std::string text = fmt::format("LoRA adapts {}.", listed(adapted));
  if (!left_out.empty()) text += fmt::format(" It leaves out {}.", listed(left_out));
  if (learns && sites.has_experts() && std::ranges::none_of(lora.targets, is_of_experts))
    text += fmt::format(" The routed experts take {}.", option_for_experts);
  return text;
}

}  // namespace longtune
