#include "generate/cache.h"

#include <map>

namespace longtune {

namespace {

Window first_window_that_saves_rows(const Architecture& model, Cache::Size size) {
  for (int64_t layer = 0; layer < model.config.layer_count(); ++layer) {
    const Window window = model.layer(layer).mixer().cache().window;
    if (window && *window * size.windows < size.tokens) return window;
  }
  return {};
}

}  // namespace

Cache::Cache(Device& device, const Architecture& whole, const Architecture& own,
             const Precision& precision, Size size)
    : kernels_(device.kernels()),
      size_(size),
      rolling_window_(first_window_that_saves_rows(whole, size)),
      slots_(whole.config.recurrent_layers() > 0 ? size.windows : 0) {
  Arena& arena = device.arena(Space::device);
  std::map<std::string_view, size_t> last_users;  // of the shared caches
  for (int64_t layer = 0; layer < own.config.layer_count(); ++layer) {
    const CacheSpec spec = own.layer(layer).mixer().cache();
    LayerCache cache;
    if (spec.window == rolling_window_) cache.rolling_rows = rolling_window_;
    if (spec.state_values > 0) {
      cache.states = arena.take(Part::activations, "cached states", precision.wide, slots_ + 1,
                                spec.state_values);
      kernels_.fill(cache.states, 0);  // Kernels need them to be finite.
    } else if (spec.shared_name && last_users.contains(*spec.shared_name)) {
      LayerCache& earlier = layers_[last_users.at(*spec.shared_name)];
      earlier.is_read_later = true;
      cache.rows = earlier.rows;
    } else {
      const int64_t rows = cache.rolling_rows ? rolling_rows() : size.tokens;
      cache.rows = arena.take(Part::activations, "cache", precision.narrow, rows, spec.width);
    }
    if (spec.shared_name) last_users[*spec.shared_name] = layers_.size();
    layers_.push_back(cache);
  }
}

int64_t Cache::most_sequences_of(int64_t length) const {
  int64_t most = size_.tokens / length;
  if (rolling_window_) most = std::min(most, rolling_rows() / rolling_rows_for(length));
  return slots_ > 0 ? std::min(most, slots_) : most;
}

void Cache::copy_slot(int64_t to, int64_t from) const {
  for (const LayerCache& layer : layers_) {
    if (layer.states.empty()) continue;
    kernels_.convert(layer.states.slice({to, to + 1}), layer.states.slice({from, from + 1}));
  }
}

}  // namespace longtune
