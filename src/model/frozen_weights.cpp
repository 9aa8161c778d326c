#include "model/frozen_weights.h"

#include <numeric>

namespace longtune {
namespace {

// Experts are most of a model, and a tile uses each for only a few tokens. So their matmuls read
// the codes, and they take no room as values.
bool takes_room_unpacked(const ModelStage& stage, const Weight& weight) {
  return stage.is_unpacked(weight) && !weight.holds_experts();
}

// It has no words yet.
QuantizedMatrix described(const Weight& weight, const Quantization& format) {
  const int64_t width = weight.shape.back();
  return {.code = format.code,
          .columns = weight.columns(),
          .block = format.block,
          .first_lead = format.lead_of(weight.own_rows.begin, weight.own_columns.begin, width),
          .lead_step = format.lead_of(1, 0, width)};
}

// A row that may begin inside a block, on any rank, has room for one more scale.
int64_t words_a_row(const Weight& weight, const Quantization& format) {
  QuantizedMatrix widest = described(weight, format);
  widest.columns = weight.most_columns;
  const int64_t split_step = weight.most_columns < weight.shape.back() ? weight.split.granule : 0;
  const int64_t most_lead =
      format.block - std::gcd(format.block, std::gcd(widest.lead_step, split_step));
  return widest.code_words() +
         widest.scale_words(divide_up(most_lead + widest.columns, format.block));
}

int64_t bytes_a_row(const Weight& weight, const Quantization& format) {
  return words_a_row(weight, format) * size_of(DType::int32);
}

}  // namespace

QuantizedMatrix quantized_part(Tensor bytes, const Weight& weight, const Quantization& format) {
  QuantizedMatrix matrix = described(weight, format);
  matrix.words = {bytes.space(), bytes.address(), DType::int32, weight.rows(),
                  words_a_row(weight, format)};
  return matrix;
}

FrozenWeights::FrozenWeights(Device& device, std::span<const ModelStage> stages,
                             const Group& shards, int64_t replicated_stages,
                             const Shards::Spec& spec, DType unpacked_dtype, Fetching most)
    : device_(device),
      stages_(stages),
      dtype_(spec.dtype),
      sharding_(shards, stage_bytes(), alignment(),
                {.stages = replicated_stages, .keeps_shards = false}),
      bytes_(device, sharding_, spec_of_bytes(spec, most)),
      unpacked_(device.arena(Space::device)
                    .take(Part::transfers, "unpacked weights", unpacked_dtype,
                          most_unpacked_values(), 1)) {}

PendingLease FrozenWeights::acquire(Stage stage, Fetching fetching) {
  if (fetching == Fetching::all || !sharding_.group().alone()) return bytes_.acquire(stage);
  const auto rows_of = [&](int64_t index) {
    return sharding_.rows(index, {0, bytes_before_experts(index)});
  };
  return bytes_.own().acquire(
      {.rows = rows_of(stage.index), .next = stage.next ? rows_of(*stage.next) : Span{}},
      Access::read);
}

std::vector<Tensor> FrozenWeights::matrices_in(Tensor bytes, int64_t stage, Unpacking unpacking) {
  const ModelStage& own = stages_[stage];
  const std::vector<int64_t> offsets = offsets_in(own);
  std::vector<Tensor> matrices(own.weights().size());
  Span room;
  for (const Weight& weight : own.weights()) {
    if (weight.trained) continue;
    const Span place = bytes_of(own, weight, offsets[weight.index]);
    const Tensor stored = place.end <= bytes.rows()
                              ? bytes.slice(place)
                              : bytes_.own().at_home(sharding_.rows(stage, place));
    const std::optional<Quantization>& format = own.quantization_of(weight);
    Tensor& matrix = matrices[weight.index];
    matrix = format ? stored : stored.bytes_as(dtype_).reshaped(weight.rows(), weight.columns());
    if (unpacking == Unpacking::none || !takes_room_unpacked(own, weight)) continue;
    room = Span{0, weight.padded_values}.shifted(room.end);
    const Tensor values = unpacked_.slice(room.part(0, weight.rows() * weight.columns()))
                              .reshaped(weight.rows(), weight.columns());
    if (format) {
      device_.kernels().dequantize(values, quantized_part(stored, weight, *format));
    } else {
      device_.kernels().convert(values, matrix);
    }
    matrix = values;
  }
  return matrices;
}

FrozenWeights::Held FrozenWeights::held(int64_t stage, const Weight& weight) {
  const ModelStage& own = stages_[stage];
  const Span all = bytes_of(own, weight, offsets_in(own)[weight.index]);
  const DType unit = own.quantization_of(weight) ? DType::int32 : dtype_;
  if (sharding_.is_replicated(stage))
    return {.home = bytes_.whole(stage).slice(all).bytes_as(unit), .first = 0};
  const Span stored = all.overlap(sharding_.own(stage));
  if (stored.empty()) return {};
  return {.home = bytes_.own().at_home(sharding_.rows(stage, stored)).bytes_as(unit),
          .first = (stored.begin - all.begin) / size_of(unit)};
}

std::vector<Tensor> FrozenWeights::stages_in_place() {
  std::vector<Tensor> all;
  for (int64_t stage = 0; stage < sharding_.stages(); ++stage) {
    if (sharding_.shard_length(stage) == 0 || stages_[stage].has_quantized_weights()) continue;
    if (sharding_.is_replicated(stage)) {
      all.push_back(bytes_.whole(stage));
    } else if (sharding_.group().alone()) {
      const Tensor home = bytes_.own().at_home(sharding_.rows(stage, sharding_.own(stage)));
      if (home.space() == Space::device) all.push_back(home);
    }
  }
  return all;
}

std::vector<int64_t> FrozenWeights::offsets_in(const ModelStage& stage) const {
  std::vector<int64_t> offsets(stage.weights().size() + 1);
  const auto append = [&](const Weight& weight) {
    int64_t bytes = weight.trained ? 0 : weight.padded_values * size_of(dtype_);
    if (stage.is_unpacked(weight)) {
      const std::optional<Quantization>& format = stage.quantization_of(weight);
      const int64_t row =
          format ? bytes_a_row(weight, *format) : weight.most_columns * size_of(dtype_);
      bytes = round_up(weight.most_rows * row, alignment());
    }
    offsets[weight.index] = offsets.back();
    offsets.back() += bytes;
  };
  for (const bool experts : {false, true}) {
    for (const Weight& weight : stage.weights()) {
      if (weight.holds_experts() == experts) append(weight);
    }
  }
  return offsets;
}

std::vector<int64_t> FrozenWeights::stage_bytes() const {
  std::vector<int64_t> bytes;
  for (size_t index = 0; index < stages_.size(); ++index) {
    const bool repeats = index > 0 && stages_[index].is_like(stages_[index - 1]);
    bytes.push_back(repeats ? bytes.back() : offsets_in(stages_[index]).back());
  }
  return bytes;
}

int64_t FrozenWeights::bytes_before_experts(int64_t stage) const {
  const std::vector<Weight>& weights = stages_[stage].weights();
  const auto first = std::ranges::find_if(weights, &Weight::holds_experts);
  return first == weights.end() ? sharding_.shard_length(stage)
                                : offsets_in(stages_[stage])[first->index];
}

Shards::Spec FrozenWeights::spec_of_bytes(Shards::Spec spec, Fetching most) const {
  spec.dtype = DType::byte;
  for (int64_t stage = 0; most == Fetching::all_but_experts && stage < sharding_.stages(); ++stage)
    spec.longest_piece = std::max(spec.longest_piece.value_or(0), bytes_before_experts(stage));
  return spec;
}

Span FrozenWeights::bytes_of(const ModelStage& stage, const Weight& weight, int64_t offset) const {
  const std::optional<Quantization>& format = stage.quantization_of(weight);
  const int64_t row = format ? bytes_a_row(weight, *format) : weight.columns() * size_of(dtype_);
  return {offset, offset + weight.rows() * row};
}

int64_t FrozenWeights::most_unpacked_values() const {
  int64_t most = 0;
  for (const ModelStage& stage : stages_) {
    int64_t values = 0;
    for (const Weight& weight : stage.weights()) {
      if (takes_room_unpacked(stage, weight)) values += weight.padded_values;
    }
    most = std::max(most, values);
  }
  return most;
}

}  // namespace longtune
