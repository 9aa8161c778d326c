#include "train/host_step.h"

#include "backend/cpu/cpu_backend.h"
#include "core/dynamic_map.h"

namespace longtune {
namespace {

constexpr std::array value_fields{&TrainedValues::masters, &TrainedValues::mean,
                                  &TrainedValues::square, &TrainedValues::gradients,
                                  &TrainedValues::weights};
constexpr std::array block_fields{&TrainedValues::scales, &TrainedValues::peaks};

bool needs_buffer(Tensor home) { return home.space() != Space::host && !home.empty(); }

// A chunk should take long enough that queueing it costs little.
int64_t chunk_size_for(const TrainedValues& largest) {
  constexpr int64_t buffer_bytes = 12 << 20;  // for one chunk
  int64_t bytes_a_value = 0;
  for (const auto field : value_fields) {
    if (needs_buffer(largest.*field)) bytes_a_value += size_of((largest.*field).dtype());
  }
  const int64_t fitting = buffer_bytes / std::max<int64_t>(bytes_a_value, 1);
  const int64_t size = std::min(largest.masters.size(), fitting / aligned_values * aligned_values);
  return largest.is_coded() ? round_up(size, moment_block_values) : size;
}

}  // namespace

Parts TrainedValues::parts(int64_t most_values) const {
  if (is_coded()) return {{0, edges.blocks}, most_values / moment_block_values};
  return {{0, masters.size()}, most_values};
}

TrainedValues TrainedValues::slice(Span part) const {
  TrainedValues sliced;
  Span values = part;
  if (is_coded()) {
    values = {edges.start_of(part.begin), edges.start_of(part.end)};
    sliced.edges = edges.slice(part.begin, part.end);
  }
  for (const auto field : value_fields) {
    if (!(this->*field).empty()) sliced.*field = (this->*field).slice_columns(values);
  }
  for (const auto field : block_fields) {
    if (!(this->*field).empty()) sliced.*field = (this->*field).slice(part);
  }
  return sliced;
}

void TrainedValues::optimize(Kernels& kernels, Tensor maps, OptimizerStep update) const {
  if (is_coded()) {
    kernels.optimize_coded(masters, {mean, square, scales, maps, edges}, gradients, peaks, update);
    return;
  }
  if (update.kind == OptimizerKind::adamw_8bit) update.kind = OptimizerKind::adamw;
  kernels.optimize(masters, {mean, square}, gradients, update);
}

Tensor shaped_like(Tensor tensor, Tensor room) {
  ensure(tensor.bytes() <= room.bytes(), "a chunk fits its buffer");
  return {room.space(), room.address(), tensor.dtype(), tensor.rows(), tensor.columns()};
}

Tensor dynamic_maps_on_host() {
  static const std::array maps{signed_dynamic_map(), unsigned_dynamic_map()};
  return Tensor::on_host(maps.data(), DType::float32, std::ssize(maps), std::ssize(maps[0]));
}

HostStep::HostStep(Device& device, const TrainedValues& largest, int threads)
    : device_(device),
      processor_(device.holds_data() ? make_cpu_backend(1) : nullptr),
      pool_(device.holds_data() ? threads : 1),
      chunk_size_(chunk_size_for(largest)) {
  for (Buffers& buffers : buffers_) {
    const auto take = [&](Field field, int64_t size) {
      if (!needs_buffer(largest.*field)) return;
      buffers.room.*field =
          device.arena(Space::host)
              .take(Part::transfers, "optimizer's chunk", (largest.*field).dtype(), 1, size);
    };
    for (const Field field : value_fields) take(field, chunk_size_);
    for (const Field field : block_fields) take(field, 2 * chunk_size_ / moment_block_values);
  }
}

void HostStep::apply(const TrainedValues& values, const OptimizerStep& update) {
  static constexpr std::array read{&TrainedValues::masters, &TrainedValues::mean,
                                   &TrainedValues::square,  &TrainedValues::gradients,
                                   &TrainedValues::scales,  &TrainedValues::peaks};
  static constexpr std::array written{&TrainedValues::masters, &TrainedValues::mean,
                                      &TrainedValues::square, &TrainedValues::weights,
                                      &TrainedValues::scales};
  run(values, read, written, [update](Kernels& kernels, const TrainedValues& block) {
    block.optimize(kernels, dynamic_maps_on_host(), update);
    if (!block.weights.empty()) kernels.convert(block.weights, block.masters);
  });
}

void HostStep::clear_moments(const TrainedValues& values) {
  static constexpr std::array moments{&TrainedValues::mean, &TrainedValues::square};
  run(values, {}, moments, [](Kernels& kernels, const TrainedValues& block) {
    for (const Field field : moments) {
      if (!(block.*field).empty()) kernels.fill(block.*field, 0);
    }
  });
}

void HostStep::run(const TrainedValues& values, std::span<const Field> read,
                   std::span<const Field> written, const Work& work) {
  device_.repeat(values.parts(chunk_size_), [&](Span part) {
    last_used_ = (last_used_ + 1) % buffers_.size();
    auto& [room, last] = buffers_.at(last_used_);
    const TrainedValues home = values.slice(part);
    TrainedValues here = home;
    int64_t bytes = 0;
    for (const auto fields : {read, written}) {
      for (const Field field : fields) {
        if (needs_buffer(home.*field)) here.*field = shaped_like(home.*field, room.*field);
        bytes += (home.*field).bytes();
      }
    }

    for (const Field field : read) {
      if (needs_buffer(home.*field))
        last = device_.copy(here.*field, home.*field, {Queue::fetching, last});
    }
    last = compute(here, bytes, work, last);
    for (const Field field : written) {
      if (needs_buffer(home.*field))
        last = device_.copy(home.*field, here.*field, {Queue::returning, last});
    }
  });
}

// A block stays in a core's cache from one kernel to the next, so memory is passed over only once.
Event HostStep::compute(const TrainedValues& chunk, int64_t bytes, const Work& work, Event after) {
  if (Rehearsal* rehearsal = device_.backend().rehearsal()) rehearsal->count_host_kernel(bytes);
  const auto task = [this, chunk, work] {
    const Parts blocks = chunk.parts(1 << 14);
    pool_.run(divide_up(blocks.rest.size(), blocks.step), [&](int64_t block, int /*thread*/) {
      work(processor_->kernels(), chunk.slice(blocks.rest.part(block, blocks.step)));
    });
  };
  return device_.run_on_host(task, {Queue::updating, after});
}

}  // namespace longtune
