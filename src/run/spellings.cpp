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
    {renamed, "max_seq_length", "max_length"},
    {renamed, "torch_dtype", "dtype"},
    {renamed, "dataset_config_name", "dataset_config"},
    {renamed, "num_processes", "devices"},
    {renamed, "mixed_precision", "bf16", {{"bf16", "true"}, {"no", "false"}, {"false", "false"}}},
    {renamed, "use_cpu", "device", {{"true", "cpu"}, {"false", "auto"}}},
    {lacking, "push_to_hub"},
    {lacking, "do_train", "true"},
    {lacking, "simcse_dropout", "0", {}, "SimCSE, which needs dropout inside attention"},
    {lacking, "tpu_use_cluster"},
  };
  for (const std::string_view name : {
      "gradient_checkpointing", "deepspeed_config", "distributed_type", "per_device_eval_batch_size",
      "precompute_ref_log_probs", "attn_implementation"}) {
    all.push_back({replaced, name});
  }
  for (const std::string_view name : {
      "compute_environment", "debug", "downcast_bf16", "hub_model_id", "log_level", "machine_rank",
      "main_training_function", "num_machines", "preprocessing_num_workers", "rdzv_backend",
      "same_network", "tpu_env", "tpu_use_sudo", "enable_cpu_affinity", "main_process_port",
      "remove_unused_columns", "disable_tqdm", "save_only_model"}) {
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
  const bool asks_for_nothing =
      spelling->ours.empty() ? text == "false" || value.empty() : text == spelling->ours;
  if (spelling->kind == Spelling::Kind::lacking && !asks_for_nothing) {
    refuse("--{} is {}, but longtune does not support {}. Leave it out.", spelling->name,
           shown(value), spelling->feature);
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
