#include "train/optimizer.h"

namespace longtune {
namespace {

Tensor flat(Tensor column) { return column.reshaped(column.empty() ? 0 : 1, column.size()); }

}  // namespace

Optimizer::Optimizer(Device& device, WeightBank& bank, Rule rule)
    : device_(device),
      bank_(bank),
      mean_(device, bank.optimizer_spec("mean", rule == Rule::adamw)),
      square_(device, bank.optimizer_spec("square", rule != Rule::sgd)) {
  // Neighbours that decay alike are joined, with the padding between them, and then cut evenly.
  std::vector<Chunk> runs;
  for (const Weight& weight : bank.table().weights()) {
    if (!weight.trained) continue;
    if (runs.empty() || runs.back().decays != weight.decays()) {
      runs.push_back({weight.values(), weight.decays()});
    }
    runs.back().values.end = weight.values().end;
  }
  for (const Chunk& run : runs) {
    for (int64_t part = 0; part < divide_up(run.values.size(), chunk_values); ++part) {
      chunks_.push_back({run.values.part(part, chunk_values), run.decays});
    }
  }
}

template <typename Body>
void Optimizer::each_chunk(Body body) {
  const int64_t count = std::ssize(chunks_);
  const auto rows = [&](int64_t index) {
    if (index == count * bank_.table().stages()) return Span{};
    return chunks_[static_cast<size_t>(index % count)].values.shifted(
        index / count * bank_.table().trained_values());
  };
  const auto all_alike = [](int64_t /*stage*/) { return 0; };
  device_.repeat({0, bank_.table().stages()}, all_alike, [&](int64_t stage) {
    int64_t index = stage * count;
    for (const Chunk& chunk : chunks_) {
      body(Piece{rows(index), rows(index + 1)}, chunk.decays);
      ++index;
    }
  });
}

void Optimizer::clear_moments() {
  each_chunk([&](Piece piece, bool /*decays*/) {
    for (Store* moment : {&mean_, &square_}) {
      if (!moment->empty()) device_.kernels().fill(flat(moment->acquire(piece, Access::write)), 0);
    }
  });
}

void Optimizer::clear_gradients() {
  each_chunk([&](Piece piece, bool /*decays*/) {
    device_.kernels().fill(flat(bank_.gradients().acquire(piece, Access::write)), 0);
  });
}

void Optimizer::add_gradient_squares(Tensor total) {
  each_chunk([&](Piece piece, bool /*decays*/) {
    device_.kernels().add_squares(total, flat(bank_.gradients().acquire(piece, Access::read)));
  });
}

void Optimizer::apply(const Update& update) {
  each_chunk([&](Piece piece, bool decays) {
    Update own = update;
    if (!decays) own.decay = 0;
    const Lease masters = bank_.masters().acquire(piece, Access::update);
    device_.kernels().optimize(
        flat(masters),
        {flat(mean_.acquire(piece, Access::update)), flat(square_.acquire(piece, Access::update))},
        flat(bank_.gradients().acquire(piece, Access::read)), own);
    if (bank_.has_masters()) {
      device_.kernels().convert(flat(bank_.trained().acquire(piece, Access::write)), flat(masters));
    }
  });
}

}  // namespace longtune
