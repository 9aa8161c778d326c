#include "objective/contrast.h"

#include <cmath>
#include <numeric>

#include "core/random.h"

namespace longtune {
namespace {

double dot(std::span<const double> a, std::span<const double> b) {
  return std::transform_reduce(a.begin(), a.end(), b.begin(), 0.0);
}

void add_scaled(std::span<double> to, double factor, std::span<const double> from) {
  for (size_t at = 0; at < to.size(); ++at) to[at] += factor * from[at];
}

// One rank's part of the matrix of queries against candidates, a tile of queries at a time.
class Similarities {
 public:
  enum Total { loss, hits, reciprocal_ranks };

  Similarities(const Contrast& step, std::span<double> gradients, std::span<const double> vectors)
      : step_(step),
        gradients_(gradients),
        vectors_(vectors),
        width_(vectors.size() / step.samples.size()) {
    for (int64_t index = 0; index < std::ssize(step.samples); ++index) {
      const Sample& sample = step.samples[index];
      norms_.push_back(std::max(std::sqrt(dot(vector(index), vector(index))), least_norm));
      texts_.push_back(std::accumulate(sample.ids, sample.ids + sample.length, uint64_t{0},
                                       [](uint64_t key, int32_t id) { return derive(key, id); }));
      if (!std::ranges::binary_search(step.queries, index)) candidates_.push_back(index);
    }
  }

  void add_tile(std::span<const int64_t> queries, std::span<double> totals) {
    scores_.resize(queries.size() * candidates_.size());
    step_.pool.run(std::ssize(candidates_), [&](int64_t column, int /*thread*/) {
      const int64_t candidate = candidates_[column];
      for (size_t row = 0; row < queries.size(); ++row) {
        scores(row)[column] =
            factor(queries[row], candidate) * dot(vector(queries[row]), vector(candidate));
      }
    });
    for (size_t row = 0; row < queries.size(); ++row) judge(scores(row), queries[row], totals);
    if (step_.needs_gradients) add_gradients(queries);
  }

  // A cosine does not change with a vector's length.
  void remove_radial_gradients() {
    step_.pool.run(std::ssize(norms_), [&](int64_t index, int /*thread*/) {
      const double along = dot(gradient(index), vector(index)) / (norms_[index] * norms_[index]);
      add_scaled(gradient(index), -along, vector(index));
    });
  }

 private:
  static constexpr double least_norm = 1e-12;  // as torch's normalize

  std::span<const double> vector(int64_t index) const {
    return vectors_.subspan(index * width_, width_);
  }
  std::span<double> gradient(int64_t index) const {
    return gradients_.subspan(index * width_, width_);
  }
  std::span<double> scores(size_t row) {
    return {&scores_[row * candidates_.size()], candidates_.size()};
  }
  double factor(int64_t query, int64_t candidate) const {
    return step_.scale / (norms_[query] * norms_[candidate]);
  }

  // Replaces a query's scores by the loss's gradient with respect to their dot products.
  void judge(std::span<double> row, int64_t query, std::span<double> totals) const {
    const int64_t positive = query + 1;
    const double own = row[std::ranges::lower_bound(candidates_, positive) - candidates_.begin()];
    const double peak = std::ranges::max(row);
    const double share = 1 / static_cast<double>(step_.queries.size());
    double sum = 0;
    double rank = 1;
    for (size_t column = 0; column < row.size(); ++column) {
      rank += row[column] >= own && texts_[candidates_[column]] != texts_[positive] ? 1 : 0;
      sum += row[column] = std::exp(row[column] - peak);
    }
    totals[loss] += share * (std::log(sum) + peak - own);
    totals[hits] += rank == 1 ? share : 0;
    totals[reciprocal_ranks] += share / rank;
    for (size_t column = 0; column < row.size(); ++column) {
      const int64_t candidate = candidates_[column];
      row[column] =
          share * factor(query, candidate) * (row[column] / sum - (candidate == positive ? 1 : 0));
    }
  }

  // Each thread takes some of the vectors' coordinates, so every sum has a fixed order.
  void add_gradients(std::span<const int64_t> queries) {
    constexpr int64_t strip_width = 64;
    const Span all{0, static_cast<int64_t>(width_)};
    step_.pool.run(divide_up(all.size(), strip_width), [&](int64_t part, int /*thread*/) {
      const Span strip = all.part(part, strip_width);
      const auto add = [&](int64_t to, double weight, int64_t from) {
        add_scaled(gradient(to).subspan(strip.begin, strip.size()), weight,
                   vector(from).subspan(strip.begin));
      };
      for (size_t column = 0; column < candidates_.size(); ++column) {
        for (size_t row = 0; row < queries.size(); ++row) {
          add(queries[row], scores(row)[column], candidates_[column]);
          add(candidates_[column], scores(row)[column], queries[row]);
        }
      }
    });
  }

  const Contrast& step_;
  std::span<double> gradients_;
  std::span<const double> vectors_;
  size_t width_;
  std::vector<double> norms_;    // of each sample
  std::vector<uint64_t> texts_;  // a hash of each sample's tokens
  std::vector<int64_t> candidates_;
  std::vector<double> scores_;
};

}  // namespace

double Contrast::loss(std::span<double> gradients, std::span<const double> vectors,
                      Metrics& metrics) const {
  constexpr int64_t tile_queries = 24;
  std::ranges::fill(gradients, 0);
  Similarities matrix{*this, gradients, vectors};
  std::array<double, 3> totals{};
  const Span own =
      Span{0, std::ssize(queries)}.share(collectives.rank().index, collectives.rank().count);
  for (const Span some : Parts{own, tile_queries}) {
    matrix.add_tile(queries.subspan(some.begin, some.size()), totals);
  }
  collectives.sum(totals);
  if (needs_gradients) {
    collectives.sum(gradients);
    matrix.remove_radial_gradients();
  }
  metrics = {{"accuracy", totals[Similarities::hits]},
             {"mrr", totals[Similarities::reciprocal_ranks]}};
  return totals[Similarities::loss];
}

}  // namespace longtune
