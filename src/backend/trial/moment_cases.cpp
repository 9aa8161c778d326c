// The cases of AdamW's 8-bit moments.

#include <algorithm>

#include "backend/trial/case_table.h"
#include "core/dynamic_map.h"

namespace longtune {
namespace moment_cases {
namespace {

constexpr OptimizerStep update{.kind = OptimizerKind::adamw_8bit,
                               .step = 3,
                               .gradient_scale = 0.6,
                               .rate = 0.3,
                               .decay = 0.1,
                               .beta1 = 0.8,
                               .beta2 = 0.95,
                               .epsilon = 0.01};
constexpr std::array moments{MeanPlaces::index, SquarePlaces::index};

const DynamicMap& map_of(int64_t moment) {
  return moment == MeanPlaces::index ? signed_dynamic_map() : unsigned_dynamic_map();
}

uint8_t nearest_code(int moment, double fraction) {
  const DynamicMap& map = map_of(moment);
  const auto* above = std::lower_bound(map.begin() + 1, map.end() - 1, fraction);
  return static_cast<uint8_t>(above - map.begin() - (2 * fraction < above[-1] + *above ? 1 : 0));
}

// Moments and gradients whose new codes are of every decade. Every fifth block is all zero. The
// codes must come out exactly, so no new moment is near the middle between two entries.
class State {
 public:
  // The peaks are so many times the blocks' largest magnitudes.
  State(Trial& t, BlockEdges edges, double peak_factor)
      : edges_(edges), peak_factor_(peak_factor), values_(edges.count), peaks_(edges.blocks) {
    const Values any = t.random();
    for (int64_t block = 0; block < edges.blocks; ++block) {
      const Span values{edges.start_of(block), edges.start_of(block + 1)};
      for (int64_t at = values.begin; at < values.end && block % 5 != 4; ++at) {
        const double size = std::pow(10, -8 * std::pow(any(0, at), 2));
        values_[at] = {size * any(1, at),
                       {nearest_code(MeanPlaces::index, size * any(2, at)),
                        nearest_code(SquarePlaces::index, size * size * std::abs(any(3, at)))}};
      }
      while (clear_close_calls(block, values)) {
      }
    }
  }

  CodedMoments coded(Trial& t, Sum scales) const {
    const auto codes = [&](int moment) {
      return t.updated(DType::byte, {1, edges_.count}, exact,
                       [&](int64_t /*row*/, int64_t at) { return values_[at].codes.at(moment); });
    };
    const auto entry = [](int64_t moment, int64_t code) { return map_of(moment).at(code); };
    return {.mean = codes(MeanPlaces::index),
            .square = codes(SquarePlaces::index),
            .scales = t.updated(wide, {edges_.blocks, 2}, scales, old_scale),
            .maps = t.input(wide, {2, 256}, entry),
            .edges = edges_};
  }

  Tensor gradients(Trial& t) const {
    return t.input(wide, {1, edges_.count},
                   [&](int64_t /*row*/, int64_t at) { return values_[at].gradient; });
  }

  Tensor peaks(Trial& t) const {
    return t.input(wide, {edges_.blocks, 2},
                   [&](int64_t block, int64_t moment) { return peaks_[block].at(moment); });
  }

 private:
  struct Value {
    double gradient = 0;
    std::array<uint8_t, 2> codes{MeanPlaces::zero_code, SquarePlaces::zero_code};
  };

  static double old_scale(int64_t block, int64_t moment) {
    return 0.25 * static_cast<double>(1 + (block + moment) % 3);
  }

  // The two whose sum is a new moment.
  static std::pair<double, double> terms_of(const Value& value, int64_t block, int moment) {
    const bool is_mean = moment == MeanPlaces::index;
    const double beta = is_mean ? update.beta1 : update.beta2;
    const double gradient = update.gradient_scale * value.gradient;
    return {beta * old_scale(block, moment) * map_of(moment).at(value.codes.at(moment)),
            (1 - beta) * (is_mean ? gradient : gradient * gradient)};
  }

  // Finds a block's peaks, and sets to zero each value whose codes rounding could change. Returns
  // whether there was one, since it may have been a peak.
  bool clear_close_calls(int64_t block, Span values) {
    bool cleared = false;
    for (const int moment : moments) {
      double& peak = peaks_[block].at(moment) = 0;
      for (int64_t at = values.begin; at < values.end; ++at) {
        const auto [kept, taken] = terms_of(values_[at], block, moment);
        peak = std::max(peak, peak_factor_ * std::abs(kept + taken));
      }
      for (int64_t at = values.begin; at < values.end && peak > 0; ++at) {
        const auto [kept, taken] = terms_of(values_[at], block, moment);
        const double margin = 1e-4 * (std::abs(kept) + std::abs(taken));
        if (nearest_code(moment, (kept + taken - margin) / peak) !=
            nearest_code(moment, (kept + taken + margin) / peak)) {
          values_[at] = {};
          cleared = true;
        }
      }
    }
    return cleared;
  }

  BlockEdges edges_;
  double peak_factor_;
  std::vector<Value> values_;
  std::vector<std::array<double, 2>> peaks_;
};

void optimize_coded(Trial& t, BlockEdges edges, bool has_peaks) {
  const State state{t, edges.with_blocks(), has_peaks ? 1.25 : 1};
  const Tensor weights = t.updated(wide, {1, edges.count}, t.bound(formula));
  const CodedMoments coded = state.coded(t, has_peaks ? exact : t.bound(formula));
  const Tensor gradients = state.gradients(t);
  t.kernels().optimize_coded(weights, coded, gradients, has_peaks ? state.peaks(t) : Tensor{},
                             update);
}

void find_moment_peaks(Trial& t, BlockEdges edges) {
  const State state{t, edges.with_blocks(), 1};
  const CodedMoments coded = state.coded(t, exact);
  const Tensor peaks = t.output(wide, {coded.edges.blocks, 2}, t.bound(formula));
  t.kernels().find_moment_peaks(peaks, coded, state.gradients(t), update);
}

void keep_larger(Trial& t, Extent shape) {
  const Tensor out = t.updated(wide, shape, exact);
  t.kernels().keep_larger(out, t.input(wide, shape));
}

}  // namespace
}  // namespace moment_cases

void add_moment_cases(CaseTable& table) {
  // With these columns some blocks have no values, and with the next a block has many rows.
  const BlockEdges far_apart{.width = 700, .first_column = 200, .columns = 130, .count = 3001};
  const BlockEdges close{.width = 24, .first_column = 8, .columns = 7, .skipped = 40, .count = 999};
  const Axis<BlockEdges> edges{{{.count = 5003}, far_apart},
                               {{.count = 1},
                                {.count = 256},
                                {.skipped = 255, .count = 2},
                                {.skipped = 100, .count = 40'003},
                                {.skipped = int64_t{1} << 33, .count = 300},
                                far_apart,
                                close}};
  table.add("optimize_coded", moment_cases::optimize_coded, edges, Axis<bool>{{false, true}});
  table.add("find_moment_peaks", moment_cases::find_moment_peaks, edges);
  table.add("keep_larger", moment_cases::keep_larger,
            Axis<Extent>{{{1, 5003}}, {{1, 1}, {3, 65}, {1, 40'003}}});
}

// The peaks are found for one of three tensor-parallel ranks.
void add_real_moment_cases(CaseTable& table, int64_t tokens) {
  const int64_t count = divide_up(tokens, 2) * llama::hidden;
  const BlockEdges split{
      .width = llama::intermediate, .first_column = 4800, .columns = 4800, .count = count};
  table.add("optimize_coded",
            Case{[=](Trial& t) { moment_cases::optimize_coded(t, {.count = count}, false); }});
  table.add("find_moment_peaks",
            Case{[=](Trial& t) { moment_cases::find_moment_peaks(t, split); }});
  table.add("keep_larger", Case{[=](Trial& t) { moment_cases::keep_larger(t, {1, count}); }});
}

}  // namespace longtune
