#include "plan/remedies.h"

#include <cmath>

#include "core/text.h"

namespace longtune {
namespace {

// The data axis makes no room, so a search for room need not try it.
Request without_data_axis(Request request) {
  Mesh& mesh = request.choice.mesh;
  if (mesh.data == 0 && mesh.context == 0 && request.job.task != Task::generation) mesh.data = 1;
  return request;
}

// The least size above `now` with which the job fits, to a percent, as an option would give it.
// `resize(hardware, bytes)` puts a size in place.
template <typename Resize>
std::optional<std::string> least_size(const Request& asked, int64_t now, Resize resize) {
  Request request = without_data_axis(asked);
  const auto fits = [&](int64_t mebibytes) {
    resize(request.hardware, mebibytes << 20);
    return Search{request}.any_fits();
  };
  int64_t too_few = std::max<int64_t>(now >> 20, 0);
  int64_t enough = int64_t{1} << 32;
  if (too_few >= enough || !fits(enough)) return {};
  while (enough - too_few > std::max<int64_t>(enough / 100, 1)) {
    const int64_t middle =
        std::max<int64_t>(std::llround(std::sqrt(too_few) * std::sqrt(enough)), too_few + 1);
    (fits(middle) ? enough : too_few) = middle;
  }
  if (enough < 16 << 10) return fmt::format("{}MiB", enough);
  return fmt::format("{}GiB", divide_up(enough, 1 << 10));
}

std::optional<std::string> larger_budget(const Request& request, int64_t Hardware::*budget) {
  return least_size(request, request.hardware.*budget,
                    [&](Hardware& hardware, int64_t bytes) { hardware.*budget = bytes; });
}

// For a CPU whose budgets are all that is free.
std::optional<std::string> more_free_memory(const Request& request) {
  const Hardware& now = request.hardware;
  const int64_t ranks = now.crew.devices_a_host;
  if (!now.is_cpu() || now.device_bytes < *now.shared_bytes / ranks) return {};
  return least_size(request, 0, [&](Hardware& hardware, int64_t more) {
    hardware.shared_bytes = *now.shared_bytes + more;
    hardware.device_bytes = now.device_bytes + more / ranks;
    hardware.host_bytes = now.host_bytes + more;
  });
}

std::optional<Crew> larger_crew(const Request& request) {
  constexpr int64_t most_worth_naming = 128;
  std::vector<Crew> crews = request.hardware.crews_up_to(most_worth_naming);
  std::erase_if(crews, [&](Crew crew) { return crew.devices <= request.hardware.crew.devices; });
  const auto fits = [&](Crew crew) {
    return Search{without_data_axis(request.with(crew))}.any_fits();
  };
  // Ranks take some of their host, so within one host more is not always better.
  const auto hosts =
      std::ranges::find_if(crews, [](Crew crew) { return crew.devices > crew.devices_a_host; });
  auto found = std::find_if(crews.begin(), hosts, fits);
  if (found == hosts) found = std::partition_point(hosts, crews.end(), std::not_fn(fits));
  return found == crews.end() ? std::nullopt : std::optional{*found};
}

std::string crew_text(Crew crew, const Request& request) {
  const int64_t hosts = crew.devices / crew.devices_a_host;
  std::string text = request.hardware.is_cpu() ? fmt::format("--devices {}", crew.devices)
                                               : fmt::format("{} such devices", crew.devices);
  if (hosts > 1) text += fmt::format(" on {} such hosts", hosts);
  return request.choice.mesh == open_mesh ? text : text + ", and no axis of the mesh fixed";
}

std::optional<std::string> farther_home(Request request) {
  while (request.choice.farthest != Home::disk) {
    Home& farthest = request.choice.farthest;
    farthest = farthest == Home::device ? Home::host : Home::disk;
    std::string option = fmt::format("--offload {}", name_in(home_names, farthest));
    if (Search{request}.any_fits()) return option;
    if (farthest != Home::disk) continue;
    if (const auto size = larger_budget(request, &Hardware::disk_bytes)) {
      return fmt::format("{} and {} free in --offload_dir", option, *size);
    }
  }
  return {};
}

// A CPU's device and host together count only where each alone has room.
std::vector<Limit> limits_passed(const Needs& needs) {
  std::vector<Limit> passed{needs.device, needs.host, needs.disk};
  if (needs.device.holds() && needs.host.holds()) passed.push_back(needs.shared);
  std::erase_if(passed, [](const Limit& limit) { return limit.holds(); });
  return passed;
}

std::string what_is_short(const Needs& needs, int64_t length) {
  std::vector<std::string> parts;
  for (const Limit& limit : limits_passed(needs)) {
    parts.push_back(fmt::format("{} {}, which is {} more than the {} that may be used",
                                size_text(limit.needed), limit.where, size_text(limit.excess()),
                                size_text(limit.allowed)));
  }
  return fmt::format("Samples of {} need {}.", counted(length, "token"),
                     fmt::join(parts, ", and "));
}

}  // namespace

Candidate closest_to_fitting(const Search& search) {
  std::vector<Candidate> all;
  for (const Layout& layout : search.leanest_layouts()) {
    all.push_back({layout, search.needs_of(layout)});
  }
  const auto shortfall = [](const Candidate& one) {
    return std::pair{limits_passed(one.needs).size(), one.needs.tightest().excess()};
  };
  const Layout closest = search.filled(std::ranges::min(all, {}, shortfall).layout);
  return {closest, search.needs_of(closest)};
}

std::vector<std::string> remedies(const Request& request, const Needs& closest,
                                  int64_t longest_length) {
  std::vector<std::string> advice{what_is_short(closest, request.workload.length)};
  const auto offer = [&](std::string_view before, const std::optional<std::string>& value,
                         std::string_view after = "") {
    if (value) advice.push_back(fmt::format("It fits with {}{}{}.", before, *value, after));
  };
  if (longest_length >= 2) offer("--max_length ", std::to_string(longest_length));
  offer("--device_memory ", larger_budget(request, &Hardware::device_bytes));
  offer("--host_memory ", larger_budget(request, &Hardware::host_bytes));
  offer("", more_free_memory(request), " more of free memory");
  offer("", larger_budget(request, &Hardware::disk_bytes), " free in --offload_dir");
  if (const auto crew = larger_crew(request)) offer("", crew_text(*crew, request));
  offer("", farther_home(request));

  const LayoutChoice open{.farthest = request.choice.farthest};
  if (Search{{request.job, request.workload, request.hardware, open}}.any_fits()) {
    advice.emplace_back(request.choice.mesh == open.mesh
                            ? "It fits without --layout."
                            : "It fits without --layout, and with no axis of the mesh fixed.");
  }
  if (advice.size() == 1) advice.emplace_back("Even the shortest samples need more than that.");
  return advice;
}

}  // namespace longtune
