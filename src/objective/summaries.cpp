#include "objective/summaries.h"

#include <algorithm>

namespace longtune {

Summaries::Summaries(Device& device, Size size)
    : device_(device),
      terms_(device, {.name = "terms",
                      .part = Part::activations,
                      .home = Home::host,
                      .dtype = DType::float32,
                      .rows = std::max(size.terms, size.tile_terms),
                      .columns = size.width,
                      .piece_rows = size.tile_terms,
                      .slots = 1}),
      by_token_(size.by_token) {
  for (Tensor* matrix : {&summaries_, &gradients_}) {
    *matrix = device.arena(Space::host)
                  .take(Part::activations, "summaries", DType::float64, size.samples, size.width);
  }
}

void Summaries::begin(std::span<const Sample> samples) {
  rows_ = by_token_ ? 0 : std::ssize(samples);
  first_rows_.clear();
  for (size_t index = 0; by_token_ && device_.holds_data() && index < samples.size(); ++index) {
    rows_ += samples[index].trained_tokens();
    first_rows_.push_back(rows_ - (samples[index].length - 1));
  }
  owners_.clear();
  settled_terms_ = 0;
  if (device_.holds_data() && !terms_.empty()) std::ranges::fill(values_of(summaries_), 0);
}

double Summaries::settle(const HostCollectives& collectives, const SampleLoss& loss) {
  device_.finish();
  if (!device_.holds_data()) return 0;
  const int64_t first = std::exchange(settled_terms_, term_count());
  const Tensor terms = terms_.at_home({first, term_count()});
  const auto owner_of = [&](int64_t term) { return gradients_.row<double>(owners_[first + term]); };

  const std::span<double> addends = values_of(gradients_);  // until the loss needs the room
  std::ranges::fill(addends, 0);
  for (int64_t term = 0; term < terms.rows(); ++term) {
    std::transform(owner_of(term), owner_of(term) + terms.columns(), terms.row<float>(term),
                   owner_of(term), std::plus<>{});
  }
  collectives.sum(addends);
  const std::span<double> summaries = values_of(summaries_);
  std::ranges::transform(summaries, addends, summaries.begin(), std::plus<>{});

  const double value = loss(values_of(gradients_), summaries);
  for (int64_t term = 0; term < terms.rows(); ++term) {
    std::copy_n(owner_of(term), terms.columns(), terms.row<float>(term));
  }
  return value;
}

std::span<double> Summaries::values_of(Tensor matrix) const {
  return {matrix.data<double>(), static_cast<size_t>(matrix.first(rows_).size())};
}

}  // namespace longtune
