#include "session/answerer.h"

#include <nlohmann/json.hpp>

#include "inputs/answer_rules.h"
#include "plan/report.h"

namespace longtune {

Answerer::Answerer(Station& station, const Options& options, ModelSource& source,
                   const Demand& demand, const std::string& advice,
                   const std::function<void(const StoredModel&)>& check)
    : station_(station), model_(source.model()) {
  AnswerRules rules = chosen_answer_rules(options, source, station.front(), station.team());
  const Planning planning{options, source, demand, station.hardware(options)};
  const PlannedModel planned_model = plan_and_open(planning, source, station.front(), advice);
  if (check) check(planned_model.weights);
  plan_ = planned_model.plan;
  const Job job = planning.job();
  device_ = station.take_memory(options, plan_);
  generator_.emplace(*device_, job, plan_.chosen.layout);
  planned_model.load(*device_, generator_->decoder());
  batcher_.emplace(*generator_, std::move(rules), job.host_threads);
}

Json Answerer::report() const {
  return {{"plan", plan_json(plan_, model_)}, {"measured", station_.measured(*device_)}};
}

Demand answer_demand(const Options& options, const ModelSource& source, const Prompts* prompts) {
  constexpr int64_t typical_answer = 256;
  const int64_t new_tokens = chosen_new_tokens(options, source).value_or(typical_answer);
  if (prompts != nullptr) return generation_demand(options, prompts->lengths, new_tokens);
  const std::optional<int64_t> room = chosen_room(options, source);
  if (!room) refuse("A plan needs --max_length or --dataset_name.");
  const int64_t count =
      options.has("batch_size") ? options.integer("batch_size") * options.integer("devices") : 1;
  return generation_demand(options, std::vector(static_cast<size_t>(count), *room), new_tokens);
}

}  // namespace longtune
