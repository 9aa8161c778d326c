#include "format/rotary.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <numbers>

#include "core/error.h"

namespace longtune {
namespace {

constexpr double turn = 2 * std::numbers::pi;
constexpr double default_theta = 10000;
constexpr const char* original_key = "original_max_position_embeddings";

struct Unscaled {
  double theta;
  double original_positions;
};

double factor_of(const Fields& scaling) {
  if (scaling.number("factor") < 1) scaling.reject("factor", "must be 1 or more");
  return scaling.number("factor");
}

// Slows each frequency by `factor`, fully where `share(index)` is 1 and not at all where it is 0.
template <typename Share>
void slow_down(Rotary& rotary, double factor, Share share) {
  for (size_t index = 0; index < rotary.frequencies.size(); ++index) {
    const double slowed = std::clamp(share(index), 0.0, 1.0);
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
  rotary.scale = scaling.positive("attention_factor",
                                  has_ratio ? temperature(scaling.number("mscale")) /
                                                  temperature(scaling.number("mscale_all_dim"))
                                            : temperature(1));
}

struct Scaling {
  std::string_view name;
  void (*apply)(Rotary&, const Fields&, Unscaled);
  std::vector<std::string_view> keys;
};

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
  const std::string key = parameters.has("rope_type") ? "rope_type" : "type";
  const std::string name = parameters.text(key, "default");
  for (const Scaling& scaling : scalings) {
    if (scaling.name == name) return scaling;
  }
  parameters.reject(key, "the rotary scalings supported are default, linear, llama3 and yarn");
}

void refuse_partial_rotation(const Fields& fields) {
  if (fields.number("partial_rotary_factor", 1) != 1) {
    fields.reject("partial_rotary_factor", "only rotating whole heads is supported");
  }
}

Rotary read_parameters(const Fields& parameters, Unscaled defaults, int64_t head_dim) {
  const Scaling& scaling = scaling_of(parameters);
  std::vector<std::string_view> known = scaling.keys;
  known.insert(known.end(),
               {"rope_type", "type", "rope_theta", original_key, "partial_rotary_factor"});
  for (const std::string& key : parameters.keys()) {
    if (parameters.has(key) && std::find(known.begin(), known.end(), key) == known.end()) {
      parameters.reject(key, fmt::format("the rope_type {} has no such field", scaling.name));
    }
  }
  refuse_partial_rotation(parameters);
  const Unscaled unscaled{parameters.positive("rope_theta", defaults.theta),
                          parameters.positive(original_key, defaults.original_positions)};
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

}  // namespace

Rotary read_rotary(const Fields& config, int64_t head_dim, int64_t trained_positions) {
  refuse_partial_rotation(config);
  const Unscaled defaults{config.positive("rope_theta", default_theta),
                          config.positive(original_key, static_cast<double>(trained_positions))};
  const std::string key = parameters_key(config);
  const Json none = Json::object();
  return read_parameters(config.is_set(key) ? config.object(key) : Fields{none, config.source()},
                         defaults, head_dim);
}

void override_rotary_scaling(Json& config, const Json& scaling) {
  const Fields asked{scaling, "--rope_scaling"};
  read_parameters(asked, {default_theta, 1}, 2);  // So that a fault in it is named as the option's.

  const std::string key = parameters_key({config, "config.json"});
  const Json before = config.value(key, Json{});
  Json parameters = scaling;
  parameters["rope_type"] = scaling_of(asked).name;
  const auto inherit = [&](const char* field) {
    if (!asked.has(field) && before.contains(field)) parameters[field] = before[field];
  };
  inherit("rope_theta");
  if (before.is_object() && scaling_of({before, key}).name == scaling_of(asked).name) {
    inherit(original_key);
  }
  // Other programs read the model's reach from max_position_embeddings.
  const Json positions = config.value("max_position_embeddings", Json{});
  if (parameters["rope_type"] == "yarn" && positions.is_number_integer()) {
    if (parameters[original_key].is_null()) parameters[original_key] = positions;
    config["max_position_embeddings"] =
        std::llround(asked.number("factor") * parameters[original_key].get<double>());
  }
  config[key] = parameters;
}

}  // namespace longtune
