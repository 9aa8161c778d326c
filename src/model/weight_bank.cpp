#include "model/weight_bank.h"

#include <exception>

#include "core/error.h"

namespace longtune {
namespace {

std::vector<int64_t> trained_values_of(std::span<const ModelStage> stages) {
  std::vector<int64_t> values;
  for (const ModelStage& stage : stages) values.push_back(stage.table().trained_values());
  return values;
}

Shards::Spec shards_spec(const WeightBank::Room& room, std::string_view name, Part part,
                         DType dtype) {
  return {.name = name,
          .part = part,
          .home = part == Part::gradients ? room.layout.homes.gradients : room.layout.homes.weights,
          .dtype = dtype,
          .slots = room.slots,
          .resident_stages = room.resident_stages};
}

}  // namespace

WeightBank::WeightBank(const Room& room, std::span<const ModelStage> stages)
    : device_(room.device),
      stages_(stages),
      wide_(room.precision.wide),
      needs_masters_(room.precision.narrow != wide_),
      optimizer_home_(room.layout.homes.optimizer),
      resident_stages_(room.resident_stages),
      frozen_(room.device, stages, room.shards, room.replicated_stages,
              shards_spec(room, "frozen weights", Part::weights, room.precision.frozen),
              room.precision.narrow, room.most_fetched),
      trained_sharding_(room.shards, trained_values_of(stages), aligned_values,
                        {.stages = room.replicated_stages}),
      kinds_(find_kinds()),
      trained_(room.device, trained_sharding_,
               shards_spec(room, "trained weights", Part::weights, room.precision.narrow)),
      gradients_spec_(shards_spec(room, "gradients", Part::gradients, wide_)) {
  if (!room.keeps_starting_version) return;
  Shards::Spec spec = shards_spec(room, "starting weights", Part::weights, room.precision.narrow);
  spec.home = std::max(spec.home, optimizer_home_);
  starting_.emplace(device_, trained_sharding_, spec);
}

void WeightBank::keep_as_starting_version() {
  for (int64_t stage = 0; stage < std::ssize(stages_); ++stage) {
    const Piece piece = trained_sharding_.piece({stage});
    if (piece.rows.empty()) continue;
    const Lease from = trained().acquire(piece, Access::read);
    const Lease to = starting_->own().acquire(piece, Access::write);
    device_.kernels().convert(to.flat(), from.flat());
  }
}

// A kind is named by its first stage.
std::vector<int64_t> WeightBank::find_kinds() const {
  std::vector<int64_t> firsts;
  std::vector<int64_t> kinds;
  for (int64_t stage = 0; stage < std::ssize(stages_); ++stage) {
    const auto alike = std::ranges::find_if(firsts, [&](int64_t first) {
      return stages_[first].is_like(stages_[stage]) && is_resident(first) == is_resident(stage) &&
             trained_sharding_.is_replicated(first) == trained_sharding_.is_replicated(stage);
    });
    kinds.push_back(alike != firsts.end() ? *alike : firsts.emplace_back(stage));
  }
  return kinds;
}

StageWeights::StageWeights(WeightBank& bank, Stage stage, Direction direction, Handout handout)
    : bank_(bank),
      index_(stage.index),
      stage_(bank.stages_[stage.index]),
      unpacking_(handout.unpacking),
      frozen_bytes_(bank.frozen_.acquire(stage, handout.fetching)),
      trained_(bank.trained_in_use().acquire(stage)),
      gradients_(direction == Direction::backward ? bank.acquire_gradients(stage) : Lease{}),
      frozen_(bank.frozen_.matrices_in(frozen_bytes_, stage.index, unpacking_)) {
  if (!gradients_.empty() && bank.stale_gradients_.erase(index_) > 0)
    bank.device_.kernels().fill(gradients_.flat(), 0);
}

// NOLINTNEXTLINE(bugprone-exception-escape): a kernel can fail, and none starts while unwinding
StageWeights::~StageWeights() noexcept(false) {
  if (bank_.on_added_ && !gradients_.empty() && std::uncaught_exceptions() == 0)
    bank_.on_added_(index_, gradients_);
}

void StageWeights::multiply(Tensor y, Tensor x, const Weight& weight, Write write) const {
  Kernels& kernels = bank_.device_.kernels();
  if (const std::optional<Quantization>& format = stage_.quantization_of(weight)) {
    kernels.quantized_gemm(y, x, quantized_part(value(weight), weight, *format),
                           x.dtype() == DType::bfloat16, write);
  } else {
    kernels.gemm(y, x, transposed(value(weight)), write, 1);
  }
}

Tensor StageWeights::stacked(const WeightStack& stack,
                             Tensor (StageWeights::*matrix_of)(const Weight&) const,
                             int64_t columns) const {
  const Tensor first = (this->*matrix_of)(stack.front());
  int64_t count = 0;
  for (const Weight& weight : stack) {
    const auto offset = static_cast<uintptr_t>(count * size_of(first.dtype()));
    ensure((this->*matrix_of)(weight).address() == first.address() + offset,
           "the weights of a stack lie end to end");
    count += weight.rows() * weight.columns();
  }
  return {first.space(), first.address(), first.dtype(), count / columns, columns};
}

GroupedFactor StageWeights::grouped(const Weight& weight) const {
  const std::optional<Quantization>& format = stage_.quantization_of(weight);
  if (!format) return {.plain = value(weight)};
  return {.quantized = quantized_part(value(weight), weight, *format)};
}

void WeightBank::drop_gradients() {
  gradients_.reset();
  stale_gradients_.clear();
  on_added_ = {};
}

void WeightBank::restart_gradients(OnAdded on_added) {
  on_added_ = std::move(on_added);
  for (int64_t stage = 0; stage < std::ssize(stages_); ++stage) stale_gradients_.insert(stage);
}

PendingLease WeightBank::acquire_gradients(Stage stage) {
  if (!stale_gradients_.contains(stage.index)) return gradients_->acquire(stage);
  return gradients().acquire(trained_sharding_.piece(stage), Access::write);
}

WeightBank::Held WeightBank::held(int64_t stage, const Weight& trained_weight) const {
  const Span values = trained_weight.values().overlap(trained_sharding_.own(stage));
  if (values.empty()) return {};
  return {.rows = trained_sharding_.rows(stage, values),
          .first = values.begin - trained_weight.room.begin};
}

Store& WeightBank::gradients() {
  gradients_->settle();
  return gradients_->own();
}

Store::Spec WeightBank::optimizer_spec(std::string_view name, bool needed) const {
  return {.name = name,
          .part = Part::optimizer,
          .home = optimizer_home_,
          .dtype = wide_,
          .rows = needed ? trained_sharding_.stored_rows() : 0,
          .columns = 1,
          .slots = 0,
          .resident_rows = needed ? trained_sharding_.rows_of_last(resident_stages_) : 0};
}

}  // namespace longtune
