#include "self_play/stages.h"

#include "core/error.h"
#include "core/text.h"

namespace longtune {

Settings training_stage(const Settings& settings, int64_t iteration) {
  const int64_t iterations = settings.self_play.iterations.value_or(1);
  const auto value_now = [&](std::string_view option, const std::vector<double>& values) {
    if (values.size() > 1 && std::ssize(values) < iterations) {
      refuse("--{} has {} values for {}. Give one, or one for each.", option, values.size(),
             counted(iterations, "iteration"));
    }
    return values.at(values.size() > 1 ? iteration : 0);
  };
  Settings stage = settings;
  stage.self_play.is_training_stage = true;
  stage.schedule.learning_rate = value_now("learning_rate", settings.self_play.learning_rates);
  stage.preference.beta = value_now("beta", settings.self_play.betas);
  return stage;
}

Settings generation_stage(const Settings& settings) {
  Settings stage = settings;
  stage.batch.size = settings.self_play.generation_batch_size;
  stage.lora.enabled = {.value = false, .given = true};
  stage.sampling.min_p = 0;
  stage.sampling.repetition_penalty = 1;
  stage.layout = {};  // The user's layout options apply only to training.
  return stage;
}

}  // namespace longtune
