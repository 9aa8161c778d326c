#include "run/spellings.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "run/options.h"

namespace longtune {
namespace {

std::vector<Spelling> all_spellings() {
  using enum Spelling::Kind;
  // clang-format off
  std::vector<Spelling> all{
    {renamed, "evaluation_strategy", "eval_strategy"},
    {renamed, "num_processes", "devices"},
    {renamed, "mixed_precision", "bf16", {{"bf16", "true"}, {"no", "false"}, {"false", "false"}}},
    {renamed, "use_cpu", "device", {{"true", "cpu"}, {"false", "auto"}}},
    {lacking, "push_to_hub"},
    {lacking, "tpu_use_cluster"},
  };
  for (const std::string_view name : {
      "gradient_checkpointing", "deepspeed_config", "distributed_type", "per_device_eval_batch_size",
      "precompute_ref_log_probs"}) {
    all.push_back({replaced, name});
  }
  for (const std::string_view name : {
      "compute_environment", "debug", "downcast_bf16", "hub_model_id", "log_level", "machine_rank",
      "main_training_function", "num_machines", "preprocessing_num_workers", "rdzv_backend",
      "same_network", "tpu_env", "tpu_use_sudo", "enable_cpu_affinity", "main_process_port"}) {
    all.push_back({harmless, name});
  }
  // clang-format on
  return all;
}

}  // namespace

Json Meaning::translate(const Json& value) const {
  if (spelling == nullptr) return value;
  std::string text = value.is_string() ? value.get<std::string>() : json_text(value);
  if (const auto flag = as_flag(text)) text = *flag ? "true" : "false";
  const bool asks_for_nothing = text == "false" || text == spelling->ours || value.empty();
  if (spelling->kind == Spelling::Kind::lacking && !asks_for_nothing) {
    refuse("--{} is {}, but longtune does not support that. Leave it out.", spelling->name,
           shown(value));
  }
  std::vector<std::string_view> known;
  for (const auto& [theirs, ours] : spelling->values) {
    if (theirs == text) return ours;
    known.push_back(theirs);
  }
  if (known.empty()) return value;
  refuse("--{} is {}, but longtune supports only {}.", spelling->name, shown(value),
         fmt::join(known, ", "));
}

Meaning meaning_of(Call call, std::string_view name) {
  static const std::vector<Spelling> spellings = all_spellings();
  std::string spelled{name};
  std::ranges::replace(spelled, '-', '_');
  if (const Option* option = own_option(call, spelled)) return {option};
  for (const Spelling& spelling : spellings) {
    if (spelling.name != spelled || !call.is_among(planned)) continue;
    if (spelling.kind != Spelling::Kind::renamed) return {nullptr, &spelling};
    if (const Option* option = own_option(call, spelling.ours)) return {option, &spelling};
  }
  refuse_option(call, name);
}

}  // namespace longtune
