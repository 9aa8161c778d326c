#include "objective/masking.h"

#include "core/random.h"

namespace longtune {

void Masking::add_masked(TokenStore& to, Sample sample, uint64_t key) const {
  constexpr double hidden_share = 0.8;
  constexpr double changed_share = 0.9;
  std::vector<int32_t> ids{sample.ids, sample.ids + sample.length};
  std::vector<int32_t> labels(ids.size(), no_label);
  for (size_t position = 0; position < ids.size(); ++position) {
    const uint64_t lot = derive(key, position);
    if (sample.labels[position] == no_label || uniform(lot) >= probability) continue;
    labels[position] = sample.labels[position];
    const double fate = hides_all ? 0 : uniform(derive(lot, 0));
    if (fate < changed_share) {
      ids[position] =
          fate < hidden_share ? mask : static_cast<int32_t>(derive(lot, 1) % vocabulary);
    }
  }
  to.add({sample.length, ids.data(), labels.data()});
}

}  // namespace longtune
