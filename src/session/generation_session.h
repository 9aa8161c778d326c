#pragma once

#include "generate/batcher.h"
#include "inputs/prompts.h"
#include "session/planning.h"
#include "session/rank_context.h"

namespace longtune {

// A model that is planned, loaded and ready to answer.
class GenerationSession {
 public:
  // `advice` is added to the message if the job does not fit. `check` sees the weights' files
  // before memory is taken.
  GenerationSession(RankContext& rank_context, const Settings& settings, ModelSource& source,
                    const Demand& demand, const std::string& advice = "",
                    const std::function<void(const StoredModel&)>& check = {});

  Batcher& batcher() { return *batcher_; }
  // The plan, and what was measured. All ranks call this together.
  Json report() const;

 private:
  RankContext& rank_context_;
  const Architecture& model_;
  Plan plan_;
  std::unique_ptr<Device> device_;
  std::optional<Job> job_;
  std::optional<ModelRunner> runner_;
  std::optional<Batcher> batcher_;
};

// Without prompts, for a batch that are all as long as there is room for.
Demand answer_demand(const Settings& settings, const ModelSource& source, const Prompts* prompts);

// Answers those that the front has no answer to yet. Null if there is no such data.
Json answer_all(RankContext& rank_context, const Settings& settings, DataSplit split);

}  // namespace longtune
