#include "plan/planner.h"

#include <algorithm>
#include <map>

#include "core/error.h"
#include "core/text.h"
#include "plan/remedies.h"

namespace longtune {
namespace {

template <typename Condition>
std::optional<Candidate> fastest(std::vector<Candidate> candidates, Condition counts) {
  std::erase_if(candidates, [&](const Candidate& one) { return !counts(one.layout); });
  if (candidates.empty()) return {};
  const double least = std::ranges::min(candidates, {}, &Candidate::seconds).seconds;
  std::erase_if(candidates,
                [&](const Candidate& one) { return one.seconds > least * equally_fast; });
  return std::ranges::min(candidates, {}, [](const Candidate& one) {
    return std::tuple{one.needs.disk.needed, one.needs.host.needed, one.needs.device.needed};
  });
}

// Resident layers make an offloading layout faster, but finding their number takes many rehearsals.
std::vector<Candidate> with_the_best_filled(std::vector<Candidate> candidates,
                                            const Search& search) {
  int worth_it = 12;
  std::ranges::stable_sort(candidates, {}, &Candidate::seconds);
  for (Candidate& one : candidates) {
    if (one.layout.homes != Homes{} && worth_it-- > 0)
      one = search.timed(search.filled(one.layout));
  }
  if (candidates.empty()) return candidates;
  const Layout best = std::ranges::min(candidates, {}, &Candidate::seconds).layout;
  if (const auto other = search.with_gradients_offloaded(best))
    candidates.push_back(search.timed(*other));
  return candidates;
}

// Why the layouts that meet a condition were not chosen, as the end of a sentence. `benefit` goes
// before their speed. Empty if the user's options allow no such layout.
template <typename Condition>
std::string against(const Search& search, const std::vector<Candidate>& fitting,
                    const Candidate& chosen, std::string_view benefit, Condition counts) {
  if (const auto other = fastest(fitting, counts)) {
    const double more = other->seconds / chosen.seconds - 1;
    if (more < equally_fast - 1) return "would be no faster";
    return fmt::format("would {}be about {:.0f}% slower", benefit, 100 * more);
  }
  std::optional<Limit> closest;
  for (const Layout& layout : search.leanest_layouts()) {
    if (!counts(layout)) continue;
    const Limit limit = search.needs_of(layout).tightest();
    if (!closest || limit.excess() < closest->excess()) closest = limit;
  }
  if (!closest) return "";
  return fmt::format("would not fit: it needs {} {}", size_text(closest->needed), closest->where);
}

std::vector<std::string> reasons_for(const Candidate& chosen, const Search& search,
                                     const std::vector<Candidate>& fitting) {
  const Layout& own = chosen.layout;
  std::vector<std::string> reasons;
  const auto consider = [&](std::string_view other, auto counts, std::string_view benefit = "") {
    const std::string verdict = against(search, fitting, chosen, benefit, counts);
    if (!verdict.empty()) reasons.push_back(fmt::format("{} {}.", other, verdict));
  };
  consider("A different mix of parallelism",
           [&](const Layout& other) { return other.mesh != own.mesh; });
  consider("Recomputing fewer activations",
           [&](const Layout& other) { return other.mesh == own.mesh && other.keep < own.keep; });
  consider(
      own.keep == Keep::all ? "Recomputing activations" : "Recomputing more activations",
      [&](const Layout& other) { return other.mesh == own.mesh && other.keep > own.keep; },
      "save memory and ");
  if (own.replicated_layers > 0) {
    consider(
        "Sharding every layer", [](const Layout& other) { return other.replicated_layers == 0; },
        "save memory and ");
  }
  if (own.homes != Homes{}) {
    consider("The fastest layout that fits without offloading",
             [](const Layout& other) { return other.homes == Homes{}; });
  }
  return reasons;
}

// Packing changes no result and comes last, so it never changes the rest of the layout. Decoding
// multiplies the weights as they are stored.
Layout with_packed_weights(const Layout& layout, const PlanRequest& request, const Search& search) {
  const Job& job = request.job;
  if (!request.hardware.unit_for(job.precision.narrow) || job.task.generates) return layout;
  Layout packed = layout;
  packed.packs_weights = true;
  const Needs needs = search.needs_of(packed);
  const bool packs_any = needs.device.needed > search.needs_of(layout).device.needed;
  return packs_any && needs.fit() ? packed : layout;
}

std::optional<double> seconds_in_bfloat16(PlanRequest request, const Candidate& chosen) {
  constexpr double worth_saying = 0.9;
  Precision& precision = request.job.precision;
  if (!request.hardware.traits.bfloat16_unit || precision.narrow == DType::bfloat16) return {};
  precision.narrow = precision.frozen = DType::bfloat16;
  const Candidate other = Search{request}.timed(chosen.layout);
  if (!other.needs.fit() || other.seconds > worth_saying * chosen.seconds) return {};
  return other.seconds;
}

std::optional<RoundPlan> round_plan(const PlanRequest& request, const Layout& layout) {
  const Job& job = request.job;
  if (!job.workload.rounds) return {};
  const Traits& traits = request.hardware.traits;
  const GenerationTurn turn = generation_turn(job, layout);
  const TurnMemory memory = memory_of(turn, job, layout, traits);
  return RoundPlan{.answers = job.workload.rounds->answers,
                   .layout = turn.layout,
                   .cache_bytes = memory.cache_bytes,
                   .sets_peak = memory.arenas.device.bytes() >
                                footprint_of_own_work(job, layout, traits).device.bytes()};
}

// The model's limits on the mesh's axes, as the end of a sentence.
std::string models_limits(Mesh chosen, const Architecture& model) {
  const ModelConfig& config = model.config;
  const TensorParallelLimit limit = model.tensor_parallel_limit();
  std::string text = fmt::format(", and this model's {} allows a tensor axis of at most {}",
                                 limit.cause, limit.ranks);
  if (chosen.pipeline > config.layer_count())
    text +=
        fmt::format(", and its layers allow a pipeline axis of at most {}", config.layer_count());
  return text;
}

// Refuses axes that no mesh has, with the nearest that one does.
void check_mesh(Mesh chosen, int64_t devices, const Job& job) {
  if (!meshes_for(chosen, devices, job).empty()) return;
  const auto describe = [&](Mesh mesh) {
    std::vector<std::string> axes;
    for (const auto& [name, axis] : mesh_axes) {
      if (chosen.*axis > 0) axes.push_back(fmt::format("{} {}", name, mesh.*axis));
    }
    return fmt::format("{}", fmt::join(axes, " and "));
  };
  std::multimap<int64_t, std::string> by_distance;
  for (const Mesh& mesh : meshes_for(open_mesh, devices, job)) {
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
      "{} cannot be split with the parallel sizes {}. The sizes must multiply to the number of "
      "devices{}. The nearest possible choice is {}.",
      counted(devices, "device"), describe(chosen), models_limits(chosen, job.model),
      fmt::join(nearest, ", or "));
}

void check_choice(const PlanRequest& request) {
  const LayoutChoice& choice = request.choice;
  const int64_t layers = request.job.model.config.layer_count();
  if (choice.sequence_tokens && *choice.sequence_tokens < request.job.workload.length) {
    refuse(
        "--layout: row_tokens is {}, but a packed sequence must hold the longest sample, which has "
        "{}.",
        *choice.sequence_tokens, counted(request.job.workload.length, "token"));
  }
  if (choice.keep && (choice.keep == Keep::nothing) == request.job.task.learns) {
    refuse(
        "--layout: keep must be \"nothing\" for commands that do not train, and cannot be "
        "\"nothing\" for those that do. Leave it out.");
  }
  for (const auto& [name, count] : {std::pair{"resident_layers", choice.resident_layers},
                                    std::pair{"replicated_layers", choice.replicated_layers}}) {
    if (count > layers)
      refuse("--layout: {} is {}, but the model has {}.", name, *count, counted(layers, "layer"));
  }
  if (choice.cached_sequences && !request.job.workload.rounds)
    refuse("--layout: cached_sequences is only for grpo. Leave it out.");
  check_mesh(choice.mesh, request.hardware.device_count.devices, request.job);
}

}  // namespace

std::vector<std::string> Plan::all_advice() const {
  std::vector<std::string> lines = advice;
  lines.insert(lines.end(), larger_machine.begin(), larger_machine.end());
  return lines;
}

Plan make_plan(const PlanRequest& request) {
  check_choice(request);
  const Search search{request};
  const std::vector<Candidate> fitting = with_the_best_filled(search.fitting(), search);
  Plan plan{.task = request.job.task,
            .fits = !fitting.empty(),
            .length = request.job.workload.length,
            .longest_length = search.longest_length(),
            .hardware = request.hardware,
            .unit = request.hardware.unit_for(request.job.precision.narrow)};
  if (!plan.fits) {
    Remedies found = remedies(request, plan.longest_length);
    plan.chosen = found.closest;
    plan.round = round_plan(request, plan.chosen.layout);
    plan.advice = std::move(found.advice);
    plan.larger_machine = std::move(found.larger_machine);
    return plan;
  }
  const Candidate best = *fastest(fitting, [](const Layout& /*any*/) { return true; });
  plan.reasons = reasons_for(best, search, fitting);
  plan.chosen = search.timed(with_packed_weights(search.filled(best.layout), request, search));
  plan.round = round_plan(request, plan.chosen.layout);
  plan.seconds_in_bfloat16 = seconds_in_bfloat16(request, plan.chosen);
  return plan;
}

}  // namespace longtune
