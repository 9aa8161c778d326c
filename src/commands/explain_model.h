#pragma once

#include <nlohmann/json.hpp>

#include "explain/model_shape.h"
#include "front/services.h"

namespace longtune::logs {

// The model of a failed job, of which only the config is needed.
struct FoundModel {
  Json config;
  ModelShape shape;
  std::string_view taken_for;  // the public model whose shape stands in
  bool is_a_lone_config = false;
};

FoundModel model_from_option(const std::string& name, Hub& hub);

// A log's word is no reason to download anything, nor to refuse.
std::optional<FoundModel> model_from_log(const std::string& name);

}  // namespace longtune::logs
