#include "train/trainer.h"

#include <cmath>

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
      decoder_(device, job.model, job.precision, layout),
      step_table_(device, {"step's tokens", Part::activations, Home::host, DType::int32,
                           job.step_tokens, TokenTable::columns, layout.tile_tokens}),
      row_table_(device, {"row's tokens", Part::attention, Home::device, DType::int32,
                          layout.homes.attention == Home::device ? layout.row_tokens : 0,
                          TokenTable::columns, layout.tile_tokens}),
      totals_(device.arena(Space::device).take(Part::scratch, "totals", job.precision.wide, 1, 2)) {
  for (WeightBank* bank : decoder_.banks()) optimizers_.emplace_back(device, *bank, job.rule);
}

StepResult Trainer::compute_gradients(std::span<const Sample> samples, int64_t step) {
  for (Optimizer& optimizer : optimizers_) optimizer.clear_gradients();
  run_rows(samples, Direction::backward,
           derive(derive(job_.seed, "dropout"), static_cast<uint64_t>(step)));
  for (Optimizer& optimizer : optimizers_) optimizer.add_gradient_squares(squares_total());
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
  const std::vector<Row> rows = cut_into_rows(samples, layout_);
  const std::vector<int64_t> kinds = row_kinds(rows);
  const auto kind = [&](int64_t index) { return kinds[static_cast<size_t>(index)]; };

  device_.repeat({0, std::ssize(rows)}, kind, [&](int64_t index) {
    const Row& row = rows[static_cast<size_t>(index)];
    std::vector<int64_t> trained;
    if (device_.holds_data()) {
      trained = write_token_table(step_table_.at_home(row.tokens_in_step()), row, loss_weight);
    }
    const Pass pass{device_,           layout_, job_.precision, row,
                    place_tokens(row), trained, dropout_key,    between_tiles_};
    decoder_.forward(pass);
    add_next_token_loss(loss_total(), pass, decoder_, direction);
    if (direction == Direction::backward) decoder_.backward(pass);
  });
}

// A tile's tokens that came from the host would queue behind the next layer's weights.
Tiled Trainer::place_tokens(const Row& row) {
  if (row_table_.empty()) return {step_table_, row.tokens_in_step().begin};
  Backend& backend = device_.backend();
  backend.wait(backend.copy(row_table_.at_home({0, row.tokens()}),
                            step_table_.at_home(row.tokens_in_step())));
  return {row_table_, 0};
}

StepResult Trainer::read_totals() {
  std::array<double, 2> totals{};
  device_.download(Tensor::on_host(totals.data(), DType::float64, 1, 2), totals_);
  return {totals[0], std::sqrt(totals[1])};
}

}  // namespace longtune
