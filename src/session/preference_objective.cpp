#include <cmath>

#include "batch/order.h"
#include "core/text.h"
#include "objective/preference.h"
#include "outputs/meter.h"
#include "session/objective.h"
#include "train/reference.h"

namespace longtune {
namespace {

// The reference is the model that training starts from. It scores every pair before the first step,
// those to train on and then those to evaluate on, so no second model is ever in memory.
class PreferenceObjective final : public Objective {
 public:
  PreferenceObjective(const RunParts& parts, int64_t batch_size, ReferenceStart start)
      : parts_(parts),
        collectives_(parts.runner.collectives()),
        batch_size_(batch_size),
        first_release_start_(start.first_release_key),
        reference_{start.key, std::move(start.surprisals)} {}

  std::vector<double> score_all() && {
    score_the_rest([](auto /*surprisals*/) {});
    return std::move(reference_.surprisals);
  }

  void prepare() override {
    if (scored_pairs() == all_pairs()) return;
    const std::optional<Path>& checkpoint = parts_.output.checkpoint_to_resume();
    if (collectives_.leads())
      checkpoint ? restore(*checkpoint / reference_file) : take_up_earlier_pass();
    collectives_.broadcast(reference_.surprisals);
    score_the_rest([this](std::span<const double> surprisals) {
      // The output folder may have been removed, and checkpoints have their own copy.
      if (collectives_.leads() && exists(progress_path()))
        append_to_reference(progress_path(), surprisals);
    });
  }

  Scores measure(const StepBatch& batch, std::optional<int64_t> step) override {
    const int64_t before = batch.split == DataSplit::training ? 0 : parts_.data.training.units();
    std::vector<double> reference;
    for (const int64_t unit : batch.units) {
      const auto pair = reference_.surprisals.begin() + 2 * (before + unit);
      reference.insert(reference.end(), pair, pair + 2);
    }
    const Preference preference{parts_.settings.preference.loss, parts_.settings.preference.beta,
                                batch.samples, reference};
    Scores scores{.weight = static_cast<double>(batch.units.size())};
    scores.result =
        run_batch(parts_.runner.trainer(), batch, step, [&](auto gradients, auto surprisals) {
          return preference.loss(gradients, surprisals, scores.metrics);
        });
    return scores;
  }

  void save(const Path& checkpoint) const override {
    write_reference(checkpoint / reference_file, reference_);
  }

 private:
  int64_t scored_pairs() const { return std::ssize(reference_.surprisals) / 2; }
  int64_t all_pairs() const {
    return parts_.data.training.units() +
           (parts_.data.evaluation ? parts_.data.evaluation->units() : 0);
  }
  Path progress_path() const { return parts_.output.path() / reference_file; }

  void restore(const Path& path) {
    std::optional<Reference> stored = read_reference(path);
    if (!stored || std::ssize(stored->surprisals) != 2 * all_pairs()) {
      refuse(
          "{} is missing or damaged: it must have the reference's scores of {}. Resume from "
          "another checkpoint.",
          path.string(), counted(all_pairs(), "pair"));
    }
    reference_ = std::move(*stored);
  }

  // Only whole batches count, so that the rest are those of an unbroken pass.
  void take_up_earlier_pass() {
    const std::optional<Reference> earlier = read_reference(progress_path());
    if (earlier && (earlier->start == reference_.start || earlier->start == first_release_start_)) {
      int64_t pairs = std::min(std::ssize(earlier->surprisals) / 2, all_pairs());
      const int64_t to_train_on = parts_.data.training.units();
      if (pairs < all_pairs())
        pairs -= (pairs < to_train_on ? pairs : pairs - to_train_on) % batch_size_;
      reference_.surprisals.assign(earlier->surprisals.begin(),
                                   earlier->surprisals.begin() + 2 * pairs);
      parts_.services.reporter.say(
          fmt::format("The reference model had scored {} already.", counted(pairs, "pair")));
    }
    write_text(parts_.output.path() / reference_date_file, parts_.services.data.template_date());
    write_reference(progress_path(), reference_);
  }

  // `keep` gets each batch's surprisals.
  void score_the_rest(const std::function<void(std::span<const double>)>& keep) {
    Meter meter{parts_.services.reporter, "Scored with the reference model", scored_pairs(),
                all_pairs()};
    for (int64_t tokens = 0; scored_pairs() < all_pairs();) {
      const size_t before = reference_.surprisals.size();
      tokens += score_next_batch();
      keep(std::span{reference_.surprisals}.subspan(before));
      meter.show(scored_pairs(), tokens);
    }
  }

  // Returns its tokens.
  int64_t score_next_batch() {
    const int64_t to_train_on = parts_.data.training.units();
    const bool evaluates = scored_pairs() >= to_train_on;
    const Dataset& data = evaluates ? *parts_.data.evaluation : parts_.data.training;
    const int64_t first = scored_pairs() - (evaluates ? to_train_on : 0);
    std::vector<int64_t> units = in_order(std::min(batch_size_, data.units() - first));
    for (int64_t& unit : units) unit += first;
    const std::vector<Sample> samples = data.samples_of(units);

    std::vector<double> found;
    parts_.runner.trainer().evaluate(samples, [&](auto /*gradients*/, auto surprisals) {
      found.assign(surprisals.begin(), surprisals.end());
      return 0.0;
    });
    if (!std::ranges::all_of(found, [](double value) { return std::isfinite(value); })) {
      fail(Failure::run, "The model's log-probabilities are not finite. Check its weights.");
    }
    reference_.surprisals.insert(reference_.surprisals.end(), found.begin(), found.end());
    return all_tokens(samples);
  }

  RunParts parts_;
  HostCollectives collectives_;
  int64_t batch_size_;
  uint64_t first_release_start_;
  Reference reference_;
};

}  // namespace

std::unique_ptr<Objective> preference_objective(const RunParts& parts, int64_t batch_size,
                                                ReferenceStart start) {
  return std::make_unique<PreferenceObjective>(parts, batch_size, std::move(start));
}

std::vector<double> reference_surprisals(const RunParts& parts, int64_t batch_size) {
  return PreferenceObjective{parts, batch_size, {}}.score_all();
}

}  // namespace longtune
