#include "train/trainer.h"

#include <cmath>

#include "core/error.h"
#include "core/random.h"
#include "objective/next_token.h"
#include "objective/pooling.h"

namespace longtune {
namespace {

Summaries::Size summaries_for(const Job& job, const Layout& layout) {
  if (job.task == Task::next_token) return {};
  const int64_t tokens = most_held_of_step(job.step_tokens, layout);
  if (job.task == Task::preference) return {1, job.step_samples, tokens, layout.tile_tokens};
  const int64_t pieces = job.step_samples + most_tiles_of_step(job.step_tokens, layout);
  return {job.model.config.hidden, job.step_samples, std::min(tokens, pieces), layout.tile_tokens};
}

}  // namespace

Trainer::Trainer(ModelWeights& weights, const Job& job, const Layout& layout)
    : device_(weights.device()),
      job_(job),
      layout_(layout),
      groups_(layout.mesh, device_.network().rank().index),
      model_(weights.model()),
      decoder_(weights, job.precision, layout),
      rows_(device_, layout, groups_.context.index, job.step_tokens),
      summaries_(device_, summaries_for(job, layout)),
      totals_(
          device_.arena(Space::device).take(Part::scratch, "totals", job.precision.wide, 1, 2)) {
  ensure(layout.mesh.devices() == device_.network().rank().count, "the mesh has every rank");
  if (!job.learns()) return;
  if (layout.homes.optimizer != Home::device) {
    int64_t largest = 0;
    for (WeightBank* bank : weights.banks()) {
      largest = std::max(largest, bank->trained_sharding().longest_shard());
    }
    host_step_.emplace(device_, job.precision, std::min(largest, chunk_values), job.host_threads);
  }
  for (WeightBank* bank : weights.banks()) {
    bank->take_masters();
    bank->take_gradients();
    optimizers_.emplace_back(device_, *bank, job.optimizer, groups_.tensor,
                             host_step_ ? &*host_step_ : nullptr);
  }
}

StepResult Trainer::compute_gradients(std::span<const Sample> samples, int64_t step,
                                      const SampleLoss& loss) {
  for (Optimizer& optimizer : optimizers_) optimizer.clear_gradients();
  const uint64_t dropout_key = derive(derive(job_.seed, "dropout"), static_cast<uint64_t>(step));
  const bool drops = job_.task != Task::preference;
  const double on_host = run_rows(samples, Direction::backward,
                                  drops ? std::optional{dropout_key} : std::nullopt, loss);
  for (Optimizer& optimizer : optimizers_) optimizer.complete_gradients(squares_total());
  const StepResult on_devices = read_totals();
  return {on_host + on_devices.loss, on_devices.gradient_norm};
}

void Trainer::apply(const OptimizerStep& update) {
  for (Optimizer& optimizer : optimizers_) optimizer.apply(update);
}

double Trainer::evaluate(std::span<const Sample> samples, const SampleLoss& loss) {
  const double on_host = run_rows(samples, Direction::forward, std::nullopt, loss);
  return on_host + read_totals().loss;
}

bool Trainer::cut_into_rows(std::span<const Sample> samples) {
  const int64_t coupled = job_.coupled_samples();
  bool stay_together = job_.task != Task::contrast;
  for (int64_t index = 0, tokens = 0; index < std::ssize(samples); ++index) {
    tokens = samples[index].length + (index % coupled == 0 ? 0 : tokens);
    stay_together = stay_together && tokens <= layout_.row_tokens;
  }
  const int64_t divisor =
      summaries_.terms().empty() ? std::max<int64_t>(trained_tokens(samples), 1) : 1;
  const auto cost = [&](int64_t length) { return model_.cost_of(length); };
  summaries_.begin(std::ssize(samples));
  rows_.begin(rows_of(groups_.data.index, samples, layout_, cost, stay_together ? coupled : 1),
              {samples, 1 / static_cast<float>(divisor), model_.embedding().matrix().own_rows,
               model_.config.padding_token, model_.config.pooling},
              summaries_);
  return stay_together;
}

// Where a loss couples rows, all but the last go forward twice: for their summaries, and again once
// the loss has given those a gradient. That is exact.
double Trainer::run_rows(std::span<const Sample> samples, Direction direction,
                         std::optional<uint64_t> dropout_key, const SampleLoss& loss) {
  device_.kernels().fill(totals_, 0);
  const bool stand_alone = cut_into_rows(samples);
  const bool backward = direction == Direction::backward;
  const bool summarizes = !summaries_.terms().empty();
  const auto forward_then = [&](Span some, auto body) {
    rows_.each(some, [&](const PackedSequence& row, Tiled tokens,
                         std::span<const TileTargets> tile_targets) {
      const Pass pass{device_, layout_,      job_.precision, groups_,  row,
                      tokens,  tile_targets, dropout_key,    may_stop_};
      decoder_.forward(pass);
      body(pass);
    });
  };
  const auto learn = [&](const Pass& pass) {
    score(pass, Direction::backward);
    decoder_.backward(pass);
  };

  const bool some_wait = summarizes && !(stand_alone && backward);
  const Span waiting{0, some_wait ? std::max<int64_t>(rows_.count() - 1, 0) : 0};
  double on_host = 0;
  forward_then(waiting, [&](const Pass& pass) { score(pass, Direction::forward); });
  forward_then({waiting.end, rows_.count()}, [&](const Pass& pass) {
    if (summarizes || !backward) score(pass, Direction::forward);
    if (summarizes) on_host = summaries_.settle(collectives(), loss);
    if (backward) learn(pass);
  });
  if (backward) forward_then(waiting, learn);
  return on_host;
}

void Trainer::score(const Pass& pass, Direction direction) {
  if (model_.config.pooling) return pool_tokens(summaries_.terms(), pass, decoder_, direction);
  score_tokens(loss_total(), summaries_.terms(), pass, decoder_, direction);
}

StepResult Trainer::read_totals() {
  std::array<double, 2> own{};
  device_.download(Tensor::on_host(own.data(), DType::float64, 1, 2), totals_);
  if (!device_.holds_data()) return {};
  double loss = 0;
  double squares = 0;
  for (const std::array<double, 2>& totals : collectives().share(own)) {
    loss += totals[0];
    squares += totals[1];
  }
  return {loss, std::sqrt(squares)};
}

}  // namespace longtune
