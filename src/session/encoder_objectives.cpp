#include "core/error.h"
#include "core/random.h"
#include "core/text.h"
#include "objective/contrast.h"
#include "objective/masking.h"
#include "session/objective.h"

namespace longtune {
namespace {

class ContrastObjective final : public Objective {
 public:
  explicit ContrastObjective(const RunParts& parts) : parts_(parts) {}

  Scores measure(const StepBatch& batch, std::optional<int64_t> step) override {
    const Dataset& data = step ? parts_.data.training : *parts_.data.evaluation;
    std::vector<int64_t> queries;
    int64_t first = 0;
    for (const int64_t unit : batch.units)
      queries.push_back(std::exchange(first, first + data.samples_in(unit)));
    const Contrast contrast{batch.samples,
                            queries,
                            parts_.settings.encoder.loss_scale,
                            parts_.runner.collectives(),
                            parts_.settings.machine.threads,
                            step.has_value()};
    Scores scores{.weight = static_cast<double>(queries.size())};
    scores.result =
        run_batch(parts_.runner.trainer(), batch, step, [&](auto gradients, auto vectors) {
          return contrast.loss(gradients, vectors, scores.metrics);
        });
    return scores;
  }

 private:
  RunParts parts_;
};

Masking chosen_masking(const RunParts& parts) {
  const HostCollectives collectives = parts.runner.collectives();
  const MaskWords words =
      collectives
          .share(collectives.leads()
                     ? parts.services.tokenizer.mask_words(parts.source.tokenizer_folder())
                     : MaskWords{})
          .front();
  const int64_t vocabulary = parts.source.model().config.vocabulary;
  if (words.mask < 0 || words.mask >= vocabulary || words.count < 1) {
    refuse("The mask token {} is outside the model's vocabulary of {}.", words.mask,
           grouped(vocabulary));
  }
  return {parts.settings.encoder.mask_probability,
          parts.settings.encoder.collator == Collator::all_mask, words.mask,
          static_cast<int32_t>(std::min<int64_t>(words.count, vocabulary))};
}

// Each step masks anew, and every evaluation alike.
class MaskedObjective final : public Objective {
 public:
  explicit MaskedObjective(const RunParts& parts)
      : next_token_(next_token_objective(parts)),
        masking_(chosen_masking(parts)),
        seed_(derive(parts.settings.seed, "mask")) {}

  Scores measure(const StepBatch& batch, std::optional<int64_t> step) override {
    TokenStore masked;
    for (size_t index = 0; index < batch.samples.size(); ++index) {
      masking_.add_masked(masked, batch.samples[index],
                          derive(derive(seed_, step.value_or(0)), batch.units[index]));
    }
    StepBatch changed{batch.split, batch.units, {}};
    for (int64_t index = 0; index < masked.size(); ++index)
      changed.samples.push_back(masked[index]);
    return next_token_->measure(changed, step);
  }

 private:
  std::unique_ptr<Objective> next_token_;
  Masking masking_;
  uint64_t seed_;
};

}  // namespace

std::unique_ptr<Objective> contrast_objective(const RunParts& parts) {
  return std::make_unique<ContrastObjective>(parts);
}

std::unique_ptr<Objective> masked_objective(const RunParts& parts) {
  return std::make_unique<MaskedObjective>(parts);
}

}  // namespace longtune
