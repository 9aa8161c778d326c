#include "inputs/answer_rules.h"

#include <nlohmann/json.hpp>

#include "core/layout.h"
#include "format/tokenizer_files.h"
#include "plan/layout_choice.h"

namespace longtune {
namespace {

// Settings that would change Transformers' answers, each with the value that does not.
constexpr std::array<std::pair<const char*, double>, 14> unapplied_settings{
    {{"num_beams", 1},
     {"typical_p", 1},
     {"no_repeat_ngram_size", 0},
     {"min_length", 0},
     {"min_new_tokens", 0},
     {"epsilon_cutoff", 0},
     {"eta_cutoff", 0},
     {"penalty_alpha", 0},
     {"bad_words_ids", 0},
     {"suppress_tokens", 0},
     {"begin_suppress_tokens", 0},
     {"sequence_bias", 0},
     {"stop_strings", 0},
     {"forced_eos_token_id", 0}}};

Sampling chosen_sampling(const Options& options, const Fields& config) {
  const auto setting = [&](const char* name, double otherwise, double most) {
    const double value = options.has(name) ? options.number(name) : config.number(name, otherwise);
    if (value < 0 || value > most) config.reject(name, fmt::format("must be from 0 to {}", most));
    return value;
  };
  const bool samples = config.flag("do_sample", false) ||
                       std::ranges::any_of(std::array{"temperature", "top_p", "top_k", "min_p"},
                                           [&](const char* name) { return options.has(name); });
  return {options.has("repetition_penalty") ? options.number("repetition_penalty")
                                            : config.positive("repetition_penalty", 1),
          samples ? setting("temperature", 1, HUGE_VAL) : 0,
          static_cast<int64_t>(setting("top_k", 0, most_tokens)), setting("top_p", 1, 1),
          setting("min_p", 0, 1)};
}

}  // namespace

AnswerRules chosen_answer_rules(const Options& options, const ModelSource& source, Front& front,
                                const HostCollectives& collectives) {
  const Json json = source.generation_config();
  const Fields config{json, std::string{generation_config_file}};
  for (const auto& [name, neutral] : unapplied_settings) {
    if (collectives.leads() && config.is_set(name) && config.at(name) != neutral) {
      front.warn(fmt::format("The model's {} sets {}, which longtune does not apply.",
                             config.source(), name));
    }
  }
  std::vector<int32_t> stops = source.stop_tokens();
  if (collectives.leads() &&
      (stops.empty() || options.has("eos_token") || options.has("chat_template_path"))) {
    if (const auto token = front.end_token(source.tokenizer_folder())) stops.push_back(*token);
  }
  collectives.broadcast(stops);
  return {chosen_sampling(options, config),
          {stops.begin(), stops.end()},
          static_cast<uint64_t>(options.integer("seed"))};
}

std::optional<int64_t> chosen_new_tokens(const Options& options, const ModelSource& source) {
  constexpr int64_t usual = 256;
  const std::string name = "max_new_tokens";
  const Json json = source.generation_config();
  const Fields config{json, std::string{generation_config_file}};
  if (options.has(name)) return options.integer(name);
  if (options.command() == Command::chat && !config.has(name)) return {};
  return config.integer(name, 1, most_tokens, usual);
}

std::optional<int64_t> chosen_room(const Options& options, const ModelSource& source) {
  constexpr int64_t usual_chat = 8192;
  if (options.has("max_length")) return options.integer("max_length");
  if (options.has("layout")) {
    if (const auto cache = read_layout_choice({options.at("layout"), "--layout"}).row_tokens)
      return cache;
  }
  if (options.command() != Command::chat) return {};
  return std::clamp<int64_t>(source.model().config.trained_positions, 2, usual_chat);
}

}  // namespace longtune
