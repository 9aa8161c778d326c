#include "train/trainer.h"

#include <cmath>

#include "core/error.h"
#include "core/random.h"
#include "objective/next_token.h"

namespace longtune {
namespace {

// Neighbouring rows of equally long samples do the same work.
std::vector<int64_t> row_kinds(const std::vector<Row>& rows) {
  std::vector<int64_t> kinds{0};
  for (size_t row = 1; row < rows.size(); ++row) {
    const auto these = rows[row].boundaries();
    const auto those = rows[row - 1].boundaries();
    const bool alike = std::equal(these.begin(), these.end(), those.begin(), those.end());
    kinds.push_back(kinds.back() + (alike ? 0 : 1));
  }
  return kinds;
}

}  // namespace

int64_t trained_tokens(std::span<const Sample> samples) {
  int64_t count = 0;
  for (const Sample& sample : samples) count += sample.trained_tokens();
  return count;
}

Trainer::Trainer(Device& device, const Job& job, const Layout& layout)
    : device_(device),
      job_(job),
      layout_(layout),
      groups_(layout.mesh, device.network().rank().index),
      model_(job.model.config, job.model.lora, {groups_.tensor.index, groups_.tensor.size}),
      decoder_(device, model_, job.precision, layout, groups_.shards),
      step_table_(device, {"step's tokens", Part::activations, Home::host, DType::int32,
                           most_held_of_step(job.step_tokens, layout), TokenTable::columns,
                           layout.tile_tokens}),
      row_table_(device, {"row's tokens", Part::attention, Home::device, DType::int32,
                          layout.homes.attention == Home::device ? layout.held_tokens() : 0,
                          TokenTable::columns, layout.tile_tokens}),
      totals_(device.arena(Space::device).take(Part::scratch, "totals", job.precision.wide, 1, 2)) {
  ensure(layout.mesh.devices() == device.network().rank().count, "the mesh has every rank");
  if (layout.homes.optimizer != Home::device) {
    int64_t largest = 0;
    for (WeightBank* bank : decoder_.banks()) {
      largest = std::max(largest, bank->trained_sharding().shard_values());
    }
    host_step_.emplace(device, job.precision, std::min(largest, chunk_values), job.host_threads);
  }
  for (WeightBank* bank : decoder_.banks()) {
    optimizers_.emplace_back(device, *bank, job.rule, groups_.tensor,
                             host_step_ ? &*host_step_ : nullptr);
  }
}

StepResult Trainer::compute_gradients(std::span<const Sample> samples, int64_t step) {
  for (Optimizer& optimizer : optimizers_) optimizer.clear_gradients();
  run_rows(samples, Direction::backward,
           derive(derive(job_.seed, "dropout"), static_cast<uint64_t>(step)));
  for (Optimizer& optimizer : optimizers_) optimizer.complete_gradients(squares_total());
  return read_totals();
}

void Trainer::apply(const Update& update) {
  for (Optimizer& optimizer : optimizers_) optimizer.apply(update);
}

double Trainer::evaluate(std::span<const Sample> samples) {
  run_rows(samples, Direction::forward, std::nullopt);
  return read_totals().loss;
}

void Trainer::run_rows(std::span<const Sample> samples, Direction direction,
                       std::optional<uint64_t> dropout_key) {
  device_.kernels().fill(totals_, 0);
  const float loss_weight = 1 / static_cast<float>(std::max<int64_t>(trained_tokens(samples), 1));
  const TokenWriter writer{samples, loss_weight, model_.embedding.own_rows,
                           model_.config.padding_token};
  const std::vector<Row> rows = rows_of(groups_.data.index, samples, layout_,
                                        [&](int64_t length) { return model_.cost_of(length); });
  const std::vector<int64_t> kinds = row_kinds(rows);
  const auto kind = [&](int64_t index) { return kinds[static_cast<size_t>(index)]; };

  Span place;  // of the row's tokens in the step's table
  device_.repeat({0, std::ssize(rows)}, kind, [&](int64_t index) {
    const Row& row = rows[static_cast<size_t>(index)];
    place = row.deal().held(groups_.context.index, row.deal().rounds()).shifted(place.end);
    const std::vector<int64_t> trained = write_tokens(writer, row, place);
    const Pass pass{device_, layout_,     job_.precision, groups_, row, place_tokens(place),
                    trained, dropout_key, may_stop_};
    decoder_.forward(pass);
    add_next_token_loss(loss_total(), pass, decoder_, direction);
    if (direction == Direction::backward) decoder_.backward(pass);
  });
}

// Returns how many tokens each tile trains.
std::vector<int64_t> Trainer::write_tokens(const TokenWriter& writer, const Row& row, Span place) {
  if (!device_.holds_data()) return {};
  const Deal& deal = row.deal();
  const int64_t own = groups_.context.index;
  const Tensor table = step_table_.at_home(place);
  std::vector<int64_t> trained;
  for (int64_t round = 0; round < deal.rounds().end; ++round) {
    trained.push_back(
        writer.write(table.slice(deal.held(own, {round, round + 1})), row, deal.tile(own, round)));
  }
  return trained;
}

// A tile's tokens that came from the host would queue behind the next layer's weights.
Tiled Trainer::place_tokens(Span place) {
  if (row_table_.empty() || place.empty()) return {step_table_, place.begin};
  Backend& backend = device_.backend();
  backend.wait(backend.copy(row_table_.at_home({0, place.size()}), step_table_.at_home(place)));
  return {row_table_, 0};
}

StepResult Trainer::read_totals() {
  if (!device_.holds_data()) return {};
  std::array<double, 2> own{};
  device_.download(Tensor::on_host(own.data(), DType::float64, 1, 2), totals_);
  double loss = 0;
  double squares = 0;
  for (const std::array<double, 2>& totals : team().share(own)) {
    loss += totals[0];
    squares += totals[1];
  }
  return {loss, std::sqrt(squares)};
}

}  // namespace longtune
