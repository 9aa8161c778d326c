#include "session/generation_session.h"

#include <nlohmann/json.hpp>

#include "inputs/answer_rules.h"
#include "plan/report.h"

namespace longtune {

GenerationSession::GenerationSession(RankContext& rank_context, const Settings& settings,
                                     ModelSource& source, const Demand& demand,
                                     const std::string& advice,
                                     const std::function<void(const StoredModel&)>& check)
    : rank_context_(rank_context), model_(source.model()) {
  AnswerRules rules =
      chosen_answer_rules(settings, source, rank_context.services(), rank_context.collectives());
  const Planning planning{settings, source, demand, rank_context.hardware(settings)};
  const PlannedModel planned_model =
      plan_and_open(planning, source, rank_context.reporter(), advice);
  if (check) check(planned_model.weights);
  plan_ = planned_model.plan;
  const Job& job = job_.emplace(planning.job());
  device_ = rank_context.take_memory(settings, plan_);
  runner_.emplace(*device_, job, plan_.chosen.layout);
  planned_model.load(runner_->weights());
  batcher_.emplace(runner_->start_generating(job, plan_.chosen.layout), std::move(rules),
                   job.host_threads);
}

Json GenerationSession::report() const {
  return {{"plan", plan_json(plan_, model_)}, {"measured", rank_context_.measured(*device_)}};
}

Demand answer_demand(const Settings& settings, const ModelSource& source, const Prompts* prompts) {
  constexpr int64_t typical_answer = 256;
  const int64_t new_tokens = chosen_new_tokens(settings, source).value_or(typical_answer);
  if (prompts != nullptr) return generation_demand(settings, prompts->lengths, new_tokens);
  const std::optional<int64_t> room = chosen_room(settings, source);
  if (!room) refuse("A plan needs --max_length or --dataset_name.");
  const int64_t count =
      settings.batch.size ? *settings.batch.size * settings.machine.devices.value : 1;
  return generation_demand(settings, std::vector(static_cast<size_t>(count), *room), new_tokens);
}

}  // namespace longtune
