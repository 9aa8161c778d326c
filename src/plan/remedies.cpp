#include "plan/remedies.h"

#include <cmath>

#include "core/text.h"

namespace longtune {
namespace {

// The data axis makes no room, so a search for room need not try it.
Request without_data_axis(Request request) {
  Mesh& mesh = request.choice.mesh;
  if (mesh.data == 0 && mesh.context == 0) mesh.data = 1;
  return request;
}

// The least of one budget with which the job fits, to a percent, as an option would give it.
std::optional<std::string> larger_budget(const Request& asked, int64_t Hardware::*budget) {
  Request request = without_data_axis(asked);
  const auto fits = [&](int64_t mebibytes) {
    request.hardware.*budget = mebibytes << 20;
    return Search{request}.any_fits();
  };
  int64_t too_few = std::max<int64_t>(asked.hardware.*budget >> 20, 0);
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

std::string as_option(Crew crew, const Hardware& hardware) {
  if (hardware.is_cpu()) return fmt::format("--devices {}", crew.devices);
  const int64_t hosts = crew.devices / crew.devices_a_host;
  return fmt::format("{} such devices{}", crew.devices,
                     hosts == 1 ? "" : fmt::format(" on {} such hosts", hosts));
}

}  // namespace

Candidate closest_to_fitting(const Search& search) {
  std::vector<Candidate> all;
  for (const Layout& layout : search.leanest_layouts())
    all.push_back({layout, search.needs_of(layout)});
  const auto shortfall = [](const Candidate& one) {
    int64_t bytes = 0;
    for (const Limit& limit :
         {one.needs.device, one.needs.host, one.needs.disk, one.needs.shared}) {
      bytes += std::max<int64_t>(limit.excess(), 0);
    }
    return bytes;
  };
  const Layout closest = search.filled(std::ranges::min(all, {}, shortfall).layout);
  return {closest, search.needs_of(closest)};
}

std::vector<std::string> remedies(const Request& request, const Needs& closest,
                                  int64_t longest_length) {
  const Limit limit = closest.tightest();
  std::vector<std::string> advice{
      fmt::format("Samples of {} need {} {}, which is {} more than the {} that may be used.",
                  counted(request.workload.length, "token"), size_text(limit.needed), limit.where,
                  size_text(limit.excess()), size_text(limit.allowed))};
  const auto offer = [&](const std::string& change) {
    advice.push_back("It fits with " + change + ".");
  };
  const auto fits_with = [&](const LayoutChoice& choice) {
    return Search{{request.job, request.workload, request.hardware, choice}}.any_fits();
  };

  if (longest_length >= 2) offer(fmt::format("--max_length {}", longest_length));
  if (const auto size = larger_budget(request, &Hardware::device_bytes)) {
    offer("--device_memory " + *size);
  }
  if (const auto size = larger_budget(request, &Hardware::host_bytes)) {
    offer("--host_memory " + *size);
  }
  if (request.choice.farthest == Home::disk) {
    if (const auto size = larger_budget(request, &Hardware::disk_bytes)) {
      offer(*size + " free in --offload_dir");
    }
  }
  if (const auto crew = larger_crew(request)) offer(as_option(*crew, request.hardware));
  for (LayoutChoice farther = request.choice; farther.farthest != Home::disk;) {
    farther.farthest = farther.farthest == Home::device ? Home::host : Home::disk;
    if (!fits_with(farther)) continue;
    offer(fmt::format("--offload {}", name_in(home_names, farther.farthest)));
    break;
  }
  if (fits_with({.farthest = request.choice.farthest})) {
    advice.emplace_back(
        request.choice.mesh == Mesh{0, 0, 0}
            ? "It fits without --layout."
            : "It fits without --layout, --context_parallel and --tensor_parallel.");
  }
  if (advice.size() == 1)
    advice.emplace_back("Even the shortest samples need more memory than that.");
  return advice;
}

}  // namespace longtune
