#include "generate/cache.h"

namespace longtune {

std::vector<Tensor> take_caches(Device& device, const Architecture& model, DType dtype,
                                int64_t tokens) {
  const int64_t layers = model.config.layer_count();
  const auto width = [&](int64_t layer) { return model.layer(layer).mixer().cache_width(); };
  int64_t all_widths = 0;
  for (int64_t layer = 0; layer < layers; ++layer) all_widths += width(layer);
  const Tensor all =
      device.arena(Space::device).take(Part::activations, "cache", dtype, all_widths, tokens);

  std::vector<Tensor> caches;
  Span own;
  for (int64_t layer = 0; layer < layers; ++layer) {
    own = {own.end, own.end + width(layer)};
    caches.push_back(all.slice(own).reshaped(tokens, width(layer)));
  }
  return caches;
}

}  // namespace longtune
