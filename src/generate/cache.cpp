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

Cache::Cache(Device& device, const Architecture& whole, const Architecture& own, Span layers,
             const Precision& precision, Size size)
    : kernels_(device.kernels()),
      size_(size),
      rolling_window_(first_window_that_saves_rows(whole, size)),
      slots_(whole.config.recurrent_layers() > 0 ? size.windows : 0),
      layers_(static_cast<size_t>(own.config.layer_count())) {
  Arena& arena = device.arena(Space::device);
  std::map<std::string_view, int64_t> last_users;  // of the shared caches
  const int64_t marked_rows = size.bookmarks_windows ? rolling_window_.value_or(0) : 0;
  for (int64_t layer = layers.begin; layer < layers.end; ++layer) {
    const CacheSpec spec = own.layer(layer).mixer().cache();
    LayerCache& cache = layers_[layer];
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
      const int64_t rows = cache.rolling_rows ? rolling_rows() + marked_rows : size.tokens;
      cache.rows = arena.take(Part::activations, "cache", precision.narrow, rows, spec.width);
    }
    if (spec.shared_name) last_users[*spec.shared_name] = layer;
  }
}

int64_t Cache::most_sequences_of(int64_t length) const {
  int64_t most = size_.tokens / length;
  if (rolling_window_) most = std::min(most, rolling_rows() / rolling_rows_for(length));
  return slots_ > 0 ? std::min(most, slots_) : most;
}

// A cache that layers share is copied for the last of them.
void Cache::copy_lasting(Place to, Place from, int64_t tokens) const {
  for (const LayerCache& layer : layers_) {
    if (!layer.rolling_rows && !layer.is_read_later)
      copy_rows(layer.rows, to.row, from.row, tokens);
  }
}

void Cache::copy_passing(Place to, Place from, int64_t tokens) const {
  for (const LayerCache& layer : layers_) {
    if (layer.rolling_rows && !layer.is_read_later)
      copy_rows(layer.rows, to.rolling_row, from.rolling_row, rolling_rows_for(tokens));
  }
  copy_states(to, from);
}

void Cache::copy_states(Place to, Place from) const {
  for (const LayerCache& layer : layers_) copy_rows(layer.states, to.slot, from.slot, 1);
}

void Cache::copy_rows(Tensor matrix, int64_t to, int64_t from, int64_t count) const {
  if (matrix.empty() || count == 0) return;
  kernels_.convert(matrix.slice({to, to + count}), matrix.slice({from, from + count}));
}

}  // namespace longtune
