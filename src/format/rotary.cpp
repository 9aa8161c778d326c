#include "format/rotary.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numbers>

#include "core/error.h"
#include "core/layout.h"
#include "core/text.h"
#include "format/families/family.h"

namespace longtune {
namespace {

constexpr double turn = 2 * std::numbers::pi;
constexpr const char* original_key = "original_max_position_embeddings";
constexpr const char* partial_key = "partial_rotary_factor";

struct Unscaled {
  double theta;
  double original_positions;
};

double factor_of(const Fields& scaling) {
  if (scaling.number("factor") < 1) scaling.reject("factor", "must be 1 or more");
  return scaling.number("factor");
}

// Slows each frequency by `factor`, fully where `amount(index)` is 1 and not at all where it is 0.
template <typename Amount>
void slow_down(Rotary& rotary, double factor, Amount amount) {
  for (size_t index = 0; index < rotary.frequencies.size(); ++index) {
    const double slowed = std::clamp(amount(index), 0.0, 1.0);
    rotary.frequencies[index] *= 1 - slowed + slowed / factor;
  }
}

void scale_nothing(Rotary& /*rotary*/, const Fields& /*scaling*/, Unscaled /*unscaled*/) {}

void scale_linear(Rotary& rotary, const Fields& scaling, Unscaled /*unscaled*/) {
  slow_down(rotary, factor_of(scaling), [](size_t) { return 1.0; });
}

void scale_llama3(Rotary& rotary, const Fields& scaling, Unscaled unscaled) {
  const double low = scaling.positive("low_freq_factor");
  const double high = scaling.positive("high_freq_factor");
  if (high <= low) scaling.reject("high_freq_factor", "must be above low_freq_factor");
  slow_down(rotary, factor_of(scaling), [&](size_t index) {
    const double turns = unscaled.original_positions * rotary.frequencies[index] / turn;
    return (high - turns) / (high - low);
  });
}

void scale_yarn(Rotary& rotary, const Fields& scaling, Unscaled unscaled) {
  const double factor = factor_of(scaling);
  if (unscaled.theta == 1) refuse("{}: yarn cannot scale a rope_theta of 1.", scaling.source());
  const auto pairs = static_cast<double>(rotary.frequencies.size());
  const auto pair_that_makes = [&](double turns) {
    return pairs * std::log(unscaled.original_positions / (turns * turn)) /
           std::log(unscaled.theta);
  };
  double first = pair_that_makes(scaling.positive("beta_fast", 32));
  double last = pair_that_makes(scaling.positive("beta_slow", 1));
  if (scaling.flag("truncate", true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, 2 * pairs - 1);
  const double ramp = first == last ? 0.001 : last - first;
  slow_down(rotary, factor,
            [&](size_t index) { return (static_cast<double>(index) - first) / ramp; });

  const auto temperature = [&](double strength) { return 1 + 0.1 * strength * std::log(factor); };
  const bool has_ratio = scaling.is_set("mscale") && scaling.is_set("mscale_all_dim");
  rotary.scale = scaling.number("attention_factor",
                                has_ratio ? temperature(scaling.number("mscale")) /
                                                temperature(scaling.number("mscale_all_dim"))
                                          : temperature(1));
  constexpr double largest_scale = 1e4;  // Attention's scores grow with its square.
  if (rotary.scale > 0 && rotary.scale <= largest_scale) return;
  scaling.reject(scaling.has("attention_factor") ? "attention_factor" : "mscale",
                 fmt::format("attention's factor must be above 0 and at most {}", largest_scale));
}

struct Scaling {
  std::string_view name;
  void (*apply)(Rotary&, const Fields&, Unscaled);
  std::vector<std::string_view> keys;
};

std::string type_key(const Fields& parameters) {
  return parameters.has("rope_type") ? "rope_type" : "type";
}

std::string type_of(const Fields& parameters) {
  return parameters.text(type_key(parameters), "default");
}

const Scaling& scaling_of(const Fields& parameters) {
  static const std::array<Scaling, 4> scalings{{
      {"default", scale_nothing, {}},
      {"linear", scale_linear, {"factor"}},
      {"llama3", scale_llama3, {"factor", "low_freq_factor", "high_freq_factor"}},
      {"yarn",
       scale_yarn,
       {"factor", "beta_fast", "beta_slow", "truncate", "attention_factor", "mscale",
        "mscale_all_dim", "finetuned"}},
  }};
  for (const Scaling& scaling : scalings) {
    if (scaling.name == type_of(parameters)) return scaling;
  }
  parameters.reject(type_key(parameters),
                    "the rotary scalings supported are default, linear, llama3 and yarn");
}

// Those that are set, and that the parameters' type has no use for.
std::vector<std::string> foreign_keys(const Fields& parameters) {
  std::vector<std::string_view> known = scaling_of(parameters).keys;
  known.insert(known.end(), {"rope_type", "type", "rope_theta", original_key, partial_key});
  std::vector<std::string> keys = parameters.keys();
  std::erase_if(keys, [&](const std::string& key) {
    return !parameters.has(key) || std::ranges::count(known, key) > 0;
  });
  return keys;
}

bool is_partial(const Fields& fields) { return fields.number(partial_key, 1) != 1; }

void refuse_partial_rotation(const Fields& fields) {
  if (is_partial(fields)) fields.reject(partial_key, "only rotating whole heads is supported");
}

Rotary read_parameters(const Fields& parameters, Unscaled unscaled, int64_t head_dim) {
  const Scaling& scaling = scaling_of(parameters);
  Rotary rotary;
  for (int64_t column = 0; column < head_dim; column += 2) {
    const double depth = static_cast<double>(column) / static_cast<double>(head_dim);
    rotary.frequencies.push_back(std::pow(unscaled.theta, -depth));
  }
  scaling.apply(rotary, parameters, unscaled);
  rotary.scaled = scaling.apply != scale_nothing;
  return rotary;
}

// Where both are there, Transformers takes rope_scaling.
std::string parameters_key(const Fields& config) {
  const bool newer = !config.is_set("rope_scaling") && config.is_set("rope_parameters");
  return newer ? "rope_parameters" : "rope_scaling";
}

Fields parameters_of(const Fields& config) {
  static const Json none = Json::object();
  const std::string key = parameters_key(config);
  return config.is_set(key) ? config.object(key) : Fields{none, config.source()};
}

// A typing error in an option is not ignored, as a config's extra field is.
void check_asked(const Fields& asked) {
  for (const std::string& key : foreign_keys(asked))
    asked.reject(key, fmt::format("the rope_type {} has no such field", type_of(asked)));
  refuse_partial_rotation(asked);
  read_parameters(
      asked, {asked.positive("rope_theta", usual_rope_theta), asked.positive(original_key, 1)}, 2);
}

int64_t yarn_reach(const Fields& asked, double original_positions) {
  const double reach = std::round(asked.number("factor") * original_positions);
  if (reach >= 1 && reach <= most_tokens) return std::llround(reach);
  refuse("{}: a factor of {} on {} positions gives {}, but a model has from 1 to {}.",
         asked.source(), asked.number("factor"), original_positions, reach, grouped(most_tokens));
}

}  // namespace

Rotary read_rotary(const Fields& config, const RotaryDefaults& model,
                   std::vector<std::string>& ignored) {
  const Fields parameters = parameters_of(config);
  for (const std::string& key : foreign_keys(parameters)) {
    if (key.ends_with("_attention"))
      parameters.reject(key, "longtune does not support a rotation for each type of layer");
    ignored.push_back(fmt::format("{} in {}", shown(key), parameters_key(config)));
  }
  // In these families, Transformers reads it only for a scaling, and then fails.
  const Fields& rotation = parameters.has(partial_key) ? parameters : config;
  if (has_rotary_scaling(config)) refuse_partial_rotation(rotation);
  if (is_partial(rotation)) ignored.emplace_back(partial_key);
  // Transformers prefers the inner theta, and the outer positions.
  const auto positions = static_cast<double>(model.trained_positions);
  return read_parameters(
      parameters,
      {parameters.positive("rope_theta", config.positive("rope_theta", model.theta)),
       config.positive(original_key, parameters.positive(original_key, positions))},
      model.head_dim);
}

bool has_rotary_scaling(const Fields& config) {
  return type_of(parameters_of(config)) != "default";
}

Json with_rotary_scaling(const Fields& config, const Fields& asked) {
  check_asked(asked);
  if (const Family& family = family_of(config); !family.is_in_transformers())
    refuse("{} is not supported for the model_type {}.", asked.source(), family.model_type);
  const Fields before = parameters_of(config);
  Json changed = config.json();
  Json parameters = asked.json();
  parameters["rope_type"] = type_of(asked);
  const auto inherit = [&](const Fields& from, const char* field) {
    if (asked.has(field) || !from.contains(field)) return;
    from.positive(field, 1);
    parameters[field] = from.json()[field];
  };
  inherit(before, "rope_theta");
  if (type_of(before) == type_of(asked))
    inherit(config.has(original_key) ? config : before, original_key);
  // Other programs read the model's reach from max_position_embeddings.
  const char* const reach_key = "max_position_embeddings";
  if (type_of(asked) == "yarn" && config.has(reach_key)) {
    if (parameters[original_key].is_null())
      parameters[original_key] = config.integer(reach_key, 1, most_tokens);
    changed[reach_key] = yarn_reach(asked, parameters[original_key].get<double>());
  }
  if (config.has(original_key) && !parameters.value(original_key, Json{}).is_null())
    changed[original_key] = parameters[original_key];
  changed[parameters_key(config)] = parameters;
  return changed;
}

}  // namespace longtune
