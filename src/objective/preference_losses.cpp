#include "objective/preference_losses.h"

namespace longtune {
namespace formulas {
namespace {

using Number = ScoredPair::Number;
using Pair = const ScoredPair&;
using Rules = const PreferenceRules&;

Number logistic(Pair pair, Rules /*rules*/) { return -log_sigmoid(pair.margin()); }

Number hinge(Pair pair, Rules /*rules*/) { return relu(1 - pair.margin()); }

Number ipo(Pair pair, Rules rules) {
  return square(pair.chosen.mean_log_ratio() - pair.rejected.mean_log_ratio() - 0.5 / rules.beta);
}

Number sigmoid_norm(Pair pair, Rules rules) {
  return -log_sigmoid(rules.beta * (pair.chosen.mean_log_ratio() - pair.rejected.mean_log_ratio()));
}

Number robust(Pair pair, Rules rules) {
  const Number z = pair.margin();
  const double e = rules.label_smoothing;
  return (e * log_sigmoid(-z) - (1 - e) * log_sigmoid(z)) / (1 - 2 * e);
}

Number exo_pair(Pair pair, Rules rules) {
  const Number z = pair.margin();
  const double e = rules.label_smoothing;
  return sigmoid(z) * (log_sigmoid(z) - std::log1p(-e)) +
         sigmoid(-z) * (log_sigmoid(-z) - std::log(e));
}

// The difference is -log(sigmoid(z) + a sigmoid(-z)), in a form that cannot underflow.
Number udpo(Pair pair, Rules rules) {
  const Number z = pair.margin();
  const double a = rules.label_smoothing / (1 - rules.label_smoothing);
  return (1 + std::sqrt(a)) / (1 - std::sqrt(a)) * (log_sigmoid(z - std::log(a)) - log_sigmoid(z));
}

Number nca_pair(Pair pair, Rules /*rules*/) {
  return -log_sigmoid(pair.chosen.reward) -
         (log_sigmoid(-pair.chosen.reward) + log_sigmoid(-pair.rejected.reward)) / 2;
}

Number bco_pair(Pair pair, Rules /*rules*/) {
  return -log_sigmoid(pair.chosen.reward) - log_sigmoid(-pair.rejected.reward);
}

Number sppo_hard(Pair pair, Rules rules) {
  return square(pair.chosen.log_ratio - 0.5 / rules.beta) +
         square(pair.rejected.log_ratio + 0.5 / rules.beta);
}

Number apo_zero(Pair pair, Rules /*rules*/) {
  return sigmoid(-pair.chosen.reward) + sigmoid(pair.rejected.reward);
}

Number apo_down(Pair pair, Rules /*rules*/) {
  return sigmoid(pair.chosen.reward) + sigmoid(-pair.margin());
}

// The last term is sigmoid(gate) exp(-z), whose second factor alone could overflow.
Number discopop(Pair pair, Rules rules) {
  const Number z = pair.margin();
  const Number gate = z / rules.discopop_tau;
  return -sigmoid(-gate) * log_sigmoid(z) + exp(log_sigmoid(gate) - z);
}

Number sft(Pair pair, Rules /*rules*/) { return pair.answer_nll; }

Number simpo(Pair pair, Rules rules) {
  const Number z =
      rules.beta * (pair.chosen.mean_log_p() - pair.rejected.mean_log_p()) - rules.simpo_gamma;
  const double e = rules.label_smoothing;
  return rules.cpo_alpha * pair.answer_nll - (1 - e) * log_sigmoid(z) - e * log_sigmoid(-z);
}

Metrics simpo_metrics(Pair pair) { return {{"nll_loss", pair.answer_nll.value()}}; }

Number odds_margin(Pair pair) {
  return log_odds(pair.chosen.mean_log_p()) - log_odds(pair.rejected.mean_log_p());
}

Number orpo(Pair pair, Rules rules) {
  return pair.text_nll - rules.beta * log_sigmoid(odds_margin(pair));
}

Metrics orpo_metrics(Pair pair) {
  return {{"nll_loss", pair.text_nll.value()},
          {"log_odds_chosen", odds_margin(pair).value()},
          {"log_odds_ratio", log_sigmoid(odds_margin(pair)).value()}};
}

}  // namespace
}  // namespace formulas

std::span<const PreferenceLoss> preference_losses() {
  using namespace formulas;
  using enum PreferenceLoss::Needs;
  using enum PreferenceLoss::Smoothing;
  static const std::vector<PreferenceLoss> table{
      {"sigmoid", logistic},
      {"hinge", hinge},
      {"ipo", ipo},
      {"sigmoid_norm", sigmoid_norm},
      {"robust", robust, {"label_smoothing"}, below_half},
      {"exo_pair", exo_pair, {"label_smoothing"}, above_zero},
      {"udpo", udpo, {"label_smoothing"}, below_half},
      {"nca_pair", nca_pair},
      {"bco_pair", bco_pair},
      {"sppo_hard", sppo_hard},
      {"apo_zero", apo_zero},
      {"apo_down", apo_down},
      {"discopop", discopop, {"discopop_tau"}},
      {"sft", sft, {}, any, nothing},
      {"simpo",
       simpo,
       {"label_smoothing", "simpo_gamma", "cpo_alpha"},
       any,
       nothing,
       simpo_metrics},
      {"orpo", orpo, {}, any, prompts, orpo_metrics},
  };
  return table;
}

std::vector<std::string_view> preference_loss_names() {
  std::vector<std::string_view> names;
  for (const PreferenceLoss& loss : preference_losses()) names.push_back(loss.name);
  return names;
}

const PreferenceLoss& preference_loss(std::string_view name) {
  return *std::ranges::find(preference_losses(), name, &PreferenceLoss::name);
}

}  // namespace longtune
