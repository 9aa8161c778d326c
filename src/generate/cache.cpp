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

Cache::Cache(Device& device, const Architecture& whole, const Architecture& own, DType dtype,
             Size size)
    : size_(size), rolling_window_(first_window_that_saves_rows(whole, size)) {
  std::map<std::string_view, size_t> last_users;  // of the shared caches
  for (int64_t layer = 0; layer < own.config.layer_count(); ++layer) {
    const CacheSpec spec = own.layer(layer).mixer().cache();
    LayerCache cache;
    if (spec.window == rolling_window_) cache.rolling_rows = rolling_window_;
    if (spec.shared_name && last_users.contains(*spec.shared_name)) {
      LayerCache& earlier = layers_[last_users.at(*spec.shared_name)];
      earlier.is_read_later = true;
      cache.rows = earlier.rows;
    } else {
      const int64_t rows = cache.rolling_rows ? rolling_rows() : size.tokens;
      cache.rows =
          device.arena(Space::device).take(Part::activations, "cache", dtype, rows, spec.width);
    }
    if (spec.shared_name) last_users[*spec.shared_name] = layers_.size();
    layers_.push_back(cache);
  }
}

int64_t Cache::most_sequences_of(int64_t length) const {
  const int64_t whole = size_.tokens / length;
  return rolling_window_ ? std::min(whole, rolling_rows() / rolling_rows_for(length)) : whole;
}

}  // namespace longtune
