#include "plan/planner.h"

#include <algorithm>
#include <limits>
#include <map>

#include "core/error.h"
#include "core/text.h"

namespace longtune {
namespace {

constexpr int64_t most_positions = std::numeric_limits<int32_t>::max();
// Estimates cannot tell layouts apart that are this close, and then the smaller wins.
constexpr double equally_fast = 1.01;
// A row of several tiles fills them better, and fetches each weight less often.
constexpr std::array<int64_t, 3> tiles_in_a_row{0, 2, 8};
constexpr int64_t most_query_tiles = 8;

constexpr Home here = Home::device;
constexpr Home away = Home::host;
// Weights, gradients, optimizer, activations, attention: what is used least often leaves first.
constexpr std::array<Homes, 8> homes_to_try{{
    {here, here, here, here, here},
    {here, here, away, here, here},
    {here, here, here, away, here},
    {here, here, away, away, here},
    {here, here, away, away, away},
    {away, away, away, here, here},
    {away, away, away, away, here},
    {away, away, away, away, away},
}};

struct Limit {
  std::string_view where;
  int64_t needed;
  int64_t allowed;

  int64_t excess() const { return needed - allowed; }
};

Limit tightest_limit(ArenaBytes arenas, Reserve reserve, const Hardware& hardware) {
  const int64_t ranks = hardware.devices_a_host;
  std::vector<Limit> limits{
      {hardware.devices == 1 ? "on the device" : "on each device", arenas.device + reserve.device,
       hardware.device_bytes},
      {"on the host", ranks * (arenas.host + reserve.host), hardware.host_bytes}};
  if (hardware.shared_bytes) {
    limits.push_back({"of this machine's memory",
                      ranks * (arenas.device + arenas.host + reserve.temporaries),
                      *hardware.shared_bytes});
  }
  return *std::max_element(limits.begin(), limits.end(),
                           [](Limit a, Limit b) { return a.excess() < b.excess(); });
}

struct Candidate {
  Layout layout;
  Footprint footprint;
  double seconds = 0;
};

class Search {
 public:
  Search(const Job& job, const Hardware& hardware, const LayoutChoice& choice)
      : job_(job), hardware_(hardware), choice_(choice) {}

  // Of each kind, the layouts that fit with the largest tile. Farther homes only cost time once
  // nearer ones have room for every size.
  std::vector<Candidate> fitting(const Workload& workload) const {
    std::vector<Candidate> found;
    std::vector<std::pair<Mesh, Keep>> roomy;
    for (const Layout& kind : kinds()) {
      if (std::count(roomy.begin(), roomy.end(), std::pair{kind.mesh, kind.keep}) > 0) continue;
      const std::vector<Layout> layouts = sizes_that_fit(kind, workload.length);
      for (const Layout& layout : layouts) found.push_back(timed(layout, workload));
      const Layout largest =
          sized(kind, job_, workload.length, hardware_.tile_sizes.front(), tiles_in_a_row.back());
      if (std::count(layouts.begin(), layouts.end(), largest) > 0) {
        roomy.emplace_back(kind.mesh, kind.keep);
      }
    }
    return found;
  }

  Candidate closest(const Workload& workload) const {
    std::vector<Layout> layouts = kinds();
    for (Layout& layout : layouts) layout = leanest(layout, job_, workload.length);
    const auto closer = [&](const Layout& a, const Layout& b) {
      return shortfall(job_, a) < shortfall(job_, b);
    };
    const Layout layout = *std::min_element(layouts.begin(), layouts.end(), closer);
    return {layout, footprint_of(job_, layout, hardware_.traits)};
  }

  // Memory only grows with length, so each kind's limit is found by bisection.
  int64_t longest_length(const Workload& workload) const {
    int64_t longest = 0;
    const int64_t limit = choice_.row_tokens.value_or(most_positions);
    for (const Layout& kind : kinds()) {
      const auto fits = [&](int64_t length) {
        Job job = job_;
        job.step_tokens = std::max(
            length, job.step_tokens + workload.longest_in_a_step * (length - workload.length));
        return length <= limit && shortfall(job, leanest(kind, job, length)) <= 0;
      };
      int64_t stride = 1;
      for (; fits(longest + stride); stride *= 2) longest += stride;
      for (stride /= 2; stride > 0; stride /= 2) {
        if (fits(longest + stride)) longest += stride;
      }
    }
    return longest;
  }

 private:
  // The mesh, what is kept and where things live, without the sizes.
  std::vector<Layout> kinds() const {
    std::vector<Layout> kinds;
    for (const Mesh& mesh : meshes_for(choice_.mesh, hardware_.devices, job_.model.most_shares())) {
      for (Homes homes : homes_to_try) {
        for (size_t index = 0; index < home_fields.size(); ++index) {
          Home& home = homes.*home_fields.at(index).second;
          home = choice_.homes.at(index).value_or(std::min(home, choice_.farthest));
        }
        for (const Keep keep : {Keep::input, Keep::attention, Keep::all}) {
          const Layout kind{0,     0,    choice_.keep.value_or(keep),
                            homes, mesh, choice_.query_tiles.value_or(1)};
          if (std::count(kinds.begin(), kinds.end(), kind) == 0) kinds.push_back(kind);
        }
      }
    }
    return kinds;
  }

  Layout sized(Layout kind, const Job& job, int64_t length, int64_t tile, int64_t row_tiles) const {
    const Mesh& mesh = kind.mesh;
    const int64_t useful = std::min(job.step_tokens, job.step_tokens / mesh.data + length);
    const int64_t wanted = choice_.tile_tokens.value_or(tile) * row_tiles * mesh.context;
    kind.row_tokens = choice_.row_tokens.value_or(std::max(length, std::min(wanted, useful)));
    kind.tile_tokens = choice_.tile_tokens.value_or(
        std::min(tile, divide_up(kind.held_tokens(), kind.hand_tiles())));
    return kind;
  }

  std::vector<Layout> sizes_that_fit(const Layout& kind, int64_t length) const {
    std::vector<Layout> layouts;
    for (const int64_t row_tiles : tiles_in_a_row) {
      const auto layout = largest_fitting(kind, length, row_tiles);
      if (!layout) break;
      if (std::count(layouts.begin(), layouts.end(), *layout) > 0) continue;
      layouts.push_back(*layout);
      if (const Layout wider = with_more_queries(*layout); wider != *layout)
        layouts.push_back(wider);
    }
    return layouts;
  }

  // Keys that come from elsewhere come once for each group of queries.
  Layout with_more_queries(Layout layout) const {
    const bool keys_travel = layout.mesh.context > 1 || layout.homes.attention != Home::device;
    while (keys_travel && !choice_.query_tiles && layout.group_tiles() < most_query_tiles &&
           layout.group_tokens() < layout.held_tokens()) {
      Layout wider = layout;
      wider.query_tiles = 2 * layout.group_tiles();
      if (shortfall(job_, wider) > 0) break;
      layout = wider;
    }
    return layout;
  }

  Layout leanest(const Layout& kind, const Job& job, int64_t length) const {
    return sized(kind, job, length, hardware_.tile_sizes.back(), 0);
  }

  std::optional<Layout> largest_fitting(const Layout& kind, int64_t length,
                                        int64_t row_tiles) const {
    for (const int64_t tile : hardware_.tile_sizes) {
      const Layout layout = sized(kind, job_, length, tile, row_tiles);
      if (shortfall(job_, layout) <= 0) return layout;
    }
    return {};
  }

  // The bytes by which the tightest limit is passed.
  int64_t shortfall(const Job& job, const Layout& layout) const {
    const ArenaBytes arenas = footprint_of(job, layout, hardware_.traits).bytes();
    return tightest_limit(arenas, reserve_for(job.model, layout, hardware_, arenas.host), hardware_)
        .excess();
  }

  Candidate timed(const Layout& layout, const Workload& workload) const {
    const Rehearsed rehearsed =
        rehearse(job_, layout, hardware_.traits, workload.typical_step, hardware_.first_rank());
    return {layout, rehearsed.footprint, hardware_.speeds.seconds(rehearsed.step)};
  }

  const Job& job_;
  const Hardware& hardware_;
  const LayoutChoice& choice_;
};

Candidate fastest(std::vector<Candidate> candidates) {
  double least = std::numeric_limits<double>::infinity();
  for (const Candidate& candidate : candidates) least = std::min(least, candidate.seconds);
  std::erase_if(candidates,
                [&](const Candidate& one) { return one.seconds > least * equally_fast; });
  // Of equally fast ones, that which takes the least from the host, and then from the device.
  const auto size = [](const Candidate& one) {
    return std::pair{one.footprint.host.bytes(), one.footprint.device.bytes()};
  };
  return *std::min_element(candidates.begin(), candidates.end(),
                           [&](const auto& a, const auto& b) { return size(a) < size(b); });
}

std::string what_is_short(const Plan& plan) {
  const Limit limit = tightest_limit(plan.footprint.bytes(), plan.reserve, plan.hardware);
  return fmt::format("Samples of {} need {} {}, which is {} more than the {} that may be used.",
                     counted(plan.length, "token"), size_text(limit.needed), limit.where,
                     size_text(limit.excess()), size_text(limit.allowed));
}

// Each remedy has been rehearsed.
std::vector<std::string> remedies(const Plan& plan, const Job& job, const Workload& workload,
                                  const LayoutChoice& choice) {
  std::vector<std::string> advice;
  const auto fits_with = [&](const Hardware& hardware, const LayoutChoice& other) {
    return !Search{job, hardware, other}.fitting(workload).empty();
  };
  if (plan.longest_length >= 2) {
    advice.push_back(fmt::format("It fits with --max_length {}.", plan.longest_length));
  }
  Hardware larger = plan.hardware;
  larger.device_bytes = round_up(plan.footprint.device.bytes() + plan.reserve.device, 1 << 20);
  if (fits_with(larger, choice)) {
    advice.push_back(fmt::format("It fits with --device_memory {}MiB.", larger.device_bytes >> 20));
  }
  larger = plan.hardware;
  larger.host_bytes =
      round_up(larger.devices_a_host * (plan.footprint.host.bytes() + plan.reserve.host), 1 << 20);
  if (fits_with(larger, choice)) {
    advice.push_back(fmt::format("It fits with --host_memory {}MiB.", larger.host_bytes >> 20));
  }
  LayoutChoice offloading = choice;
  offloading.farthest = Home::host;
  if (fits_with(plan.hardware, offloading)) advice.emplace_back("It fits with --offload host.");
  if (fits_with(plan.hardware, {.farthest = choice.farthest})) {
    advice.emplace_back(
        choice.mesh == Mesh{0, 0, 0}
            ? "It fits without --layout."
            : "It fits without --layout, --context_parallel and --tensor_parallel.");
  }
  if (advice.empty()) advice.emplace_back("Even the shortest samples need more memory than that.");
  return advice;
}

// Refuses axes that no mesh has, with the nearest that one does.
void check_mesh(Mesh chosen, int64_t devices, const Architecture& model) {
  if (!meshes_for(chosen, devices, model.most_shares()).empty()) return;
  const auto describe = [&](Mesh mesh) {
    std::vector<std::string> axes;
    for (const auto& [name, axis] : mesh_axes) {
      if (chosen.*axis > 0) axes.push_back(fmt::format("{} {}", name, mesh.*axis));
    }
    return fmt::format("{}", fmt::join(axes, " and "));
  };
  std::multimap<int64_t, std::string> by_distance;
  for (const Mesh& mesh : meshes_for({0, 0, 0}, devices, model.most_shares())) {
    int64_t distance = 0;
    for (const auto& [name, axis] : mesh_axes) {
      if (chosen.*axis > 0) distance += std::abs(mesh.*axis - chosen.*axis);
    }
    by_distance.emplace(distance, describe(mesh));
  }
  std::vector<std::string> nearest;
  for (const auto& [distance, text] : by_distance) {
    if (nearest.size() < 2 && std::count(nearest.begin(), nearest.end(), text) == 0) {
      nearest.push_back(text);
    }
  }
  refuse(
      "No mesh of {} has {}: its three axes multiply to the devices, and this model's key-value "
      "heads allow a tensor axis of at most {}. The nearest is {}.",
      counted(devices, "device"), describe(chosen), model.most_shares(),
      fmt::join(nearest, ", or "));
}

}  // namespace

Plan make_plan(const Job& job, const Workload& workload, const Hardware& hardware,
               const LayoutChoice& choice) {
  if (choice.row_tokens && *choice.row_tokens < workload.length) {
    refuse("--layout: row_tokens is {}, but a row must hold the longest sample, of {}.",
           *choice.row_tokens, counted(workload.length, "token"));
  }
  check_mesh(choice.mesh, hardware.devices, job.model);
  const Search search{job, hardware, choice};
  const std::vector<Candidate> fitting = search.fitting(workload);
  const bool fits = !fitting.empty();
  const Candidate chosen = fits ? fastest(fitting) : search.closest(workload);
  const int64_t longest = search.longest_length(workload);
  Plan plan{fits,
            workload.length,
            fits ? std::max(longest, workload.length) : longest,
            chosen.layout,
            chosen.footprint,
            reserve_for(job.model, chosen.layout, hardware, chosen.footprint.host.bytes()),
            chosen.seconds,
            hardware};
  if (!fits) {
    plan.advice = remedies(plan, job, workload, choice);
    plan.advice.insert(plan.advice.begin(), what_is_short(plan));
  }
  return plan;
}

}  // namespace longtune
