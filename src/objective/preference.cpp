#include "objective/preference.h"

#include "objective/preference_losses.h"
#include "objective/task.h"

namespace longtune {
namespace {

using PairSurprisals = std::array<double, ScoredPair::parts>;

bool trains_on_its_end(const Sample& sample) {
  return sample.prompt_length() + sample.trained_tokens() == sample.length;
}

// `samples` and `reference` are the pair's own.
ScoredPair scored_pair(const PairSurprisals& surprisals, std::span<const Sample> samples,
                       std::span<const double> reference, ChosenTokens whole, double beta) {
  const auto surprisal = [&](ScoredPair::Part part) {
    return ScoredPair::Number::input(part, surprisals[part]);
  };
  const auto answer = [&](ScoredPair::Part side) -> ScoredPair::Answer {
    const ScoredPair::Number log_ratio = reference.empty() ? 0 : reference[side] - surprisal(side);
    return {.log_p = -surprisal(side),
            .log_ratio = log_ratio,
            .reward = beta * log_ratio,
            .tokens = static_cast<double>(samples[side].trained_tokens())};
  };
  const auto per_pair = [&](int64_t tokens) {
    return static_cast<double>(tokens) / static_cast<double>(whole.pairs);
  };
  const ScoredPair::Number chosen = surprisal(ScoredPair::chosen_answer);
  return {.chosen = answer(ScoredPair::chosen_answer),
          .rejected = answer(ScoredPair::rejected_answer),
          .answer_nll = chosen / per_pair(whole.of_answers),
          .text_nll = (surprisal(ScoredPair::prompt) + chosen) / per_pair(whole.of_texts)};
}

ScoredPair::Number weighted_loss(const ScoredPair& pair, const PreferenceRules& rules) {
  ScoredPair::Number sum;
  for (size_t index = 0; index < rules.losses.size(); ++index) {
    const double weight = rules.weights.empty() ? 1 : rules.weights[index];
    sum = sum + weight * preference_loss(rules.losses[index]).of_pair(pair, rules);
  }
  return sum;
}

// Without a reference model, TRL's rewards and log-probabilities are means over an answer's tokens.
Metrics metrics_of(const ScoredPair& pair, const PreferenceRules& rules) {
  const bool has_reference = rules.needs_reference();
  const auto log_p = [&](const ScoredPair::Answer& answer) {
    return (has_reference ? answer.log_p : answer.mean_log_p()).value();
  };
  const auto reward = [&](const ScoredPair::Answer& answer) {
    return has_reference ? answer.reward.value() : rules.beta * log_p(answer);
  };
  Metrics metrics{{"rewards/chosen", reward(pair.chosen)},
                  {"rewards/rejected", reward(pair.rejected)},
                  {"rewards/margins", reward(pair.chosen) - reward(pair.rejected)},
                  {"rewards/accuracies", reward(pair.chosen) > reward(pair.rejected) ? 1 : 0},
                  {"logps/chosen", log_p(pair.chosen)},
                  {"logps/rejected", log_p(pair.rejected)}};
  for (const std::string& name : rules.losses) {
    if (const auto own_metrics = preference_loss(name).own_metrics)
      metrics.merge(own_metrics(pair));
  }
  return metrics;
}

}  // namespace

void ChosenTokens::add(std::span<const Sample> samples) {
  for (size_t chosen = 0; chosen < samples.size(); chosen += 2) {
    ++pairs;
    of_answers += samples[chosen].trained_tokens();
    of_texts += samples[chosen].length - 1;
  }
}

Preference::Preference(const PreferenceRules& rules, std::span<const Sample> samples,
                       std::span<const double> reference, ChosenTokens whole)
    : rules_(rules),
      samples_(samples),
      reference_(reference),
      whole_(whole),
      scored_(samples.begin(), samples.end()) {
  if (whole_.pairs == 0) whole_.add(samples);
  if (!rules.needs_prompts()) return;
  // A rejected sample's prompt is in no loss, but tokens' own summaries must not have gaps.
  for (size_t index = 0; index < scored_.size(); ++index) {
    Sample& sample = scored_[index];
    if (index % 2 == 0 || !trains_on_its_end(sample)) sample.labels = sample.ids;
  }
}

void Preference::each_surprisal(const auto& visit) const {
  const bool by_token = rules_.needs_prompts();
  size_t token = 0;
  for (size_t sample = 0; sample < samples_.size(); ++sample) {
    const size_t pair = sample / 2;
    const auto side = static_cast<ScoredPair::Part>(sample % 2);
    if (!by_token) {
      visit(sample, pair, side);
      continue;
    }
    for (int64_t position = 0; position < samples_[sample].length; ++position) {
      if (scored_[sample].target(position) == no_label) continue;
      const size_t index = token++ * TokenSummary::width + TokenSummary::surprisal;
      if (samples_[sample].target(position) != no_label) {
        visit(index, pair, side);
      } else if (side == ScoredPair::chosen_answer) {
        visit(index, pair, ScoredPair::prompt);
      }
    }
  }
}

std::vector<double> Preference::answer_surprisals(std::span<const double> summaries) const {
  std::vector<double> surprisals(samples_.size());
  each_surprisal([&](size_t index, size_t pair, ScoredPair::Part part) {
    if (part != ScoredPair::prompt) surprisals[2 * pair + part] += summaries[index];
  });
  return surprisals;
}

double Preference::loss(std::span<double> gradients, std::span<const double> summaries,
                        Metrics& metrics) const {
  const size_t pairs = samples_.size() / 2;
  std::vector<PairSurprisals> surprisals(pairs);
  each_surprisal([&](size_t index, size_t pair, ScoredPair::Part part) {
    surprisals[pair][part] += summaries[index];
  });

  const double share = 1 / static_cast<double>(pairs);
  std::vector<ScoredPair::Number> losses(pairs);
  double mean = 0;
  metrics.clear();
  for (size_t pair = 0; pair < pairs; ++pair) {
    const ScoredPair scored = scored_pair(
        surprisals[pair], samples_.subspan(2 * pair, 2),
        reference_.empty() ? reference_ : reference_.subspan(2 * pair, 2), whole_, rules_.beta);
    losses[pair] = share * weighted_loss(scored, rules_);
    mean += losses[pair].value();
    for (const auto& [name, value] : metrics_of(scored, rules_)) metrics[name] += share * value;
  }

  std::ranges::fill(gradients, 0);
  each_surprisal([&](size_t index, size_t pair, ScoredPair::Part part) {
    gradients[index] = losses[pair].slope(part);
  });
  return mean;
}

}  // namespace longtune
