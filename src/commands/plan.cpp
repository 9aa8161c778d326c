#include <nlohmann/json.hpp>

#include "commands/commands.h"
#include "commands/spin.h"
#include "core/text.h"
#include "options/command_text.h"
#include "plan/chart.h"
#include "plan/report.h"
#include "session/backends.h"
#include "session/generation_session.h"

namespace longtune {
namespace {

Hardware planned_hardware(const Options& options, Front& front) {
  if (options.has("hardware")) {
    Hardware named = named_hardware(options.text("hardware"));
    named.traits.plain_row_kernels = options.text("backend") == "torch";
    return named;
  }
  const int64_t devices = options.integer("devices");
  const Hardware here = this_hardware(options, *open_backend(options, front));
  return devices == 1 ? here : here.with({devices, devices});
}

// A budget beyond what there is asks what a larger machine could do.
Hardware with_budgets(Hardware hardware, const Options& options) {
  const int64_t device = options.optional_integer("device_memory").value_or(hardware.device_bytes);
  const int64_t host = options.optional_integer("host_memory").value_or(hardware.host_bytes);
  if (hardware.is_cpu() && (device > hardware.device_bytes || host > hardware.host_bytes)) {
    hardware.shared_bytes =
        std::min(device, (int64_t{1} << 60) / most_devices) * hardware.device_count.devices_a_host +
        host;
  }
  hardware.device_bytes = device;
  hardware.host_bytes = host;
  hardware.device_available_bytes = std::max(hardware.device_available_bytes, device);
  hardware.host_available_bytes = std::max(hardware.host_available_bytes, host);
  hardware.host_is_assumed = hardware.host_is_assumed && !options.has("host_memory");
  return hardware;
}

void draw_chart(const Options& options, const ModelSource& source, const Request& request) {
  const Path path = options.text("chart");
  if (path.extension() != ".svg") refuse("--chart {} must end in .svg.", path.string());
  const Path model =
      options.text(options.has("model_name_or_path") ? "model_name_or_path" : "adapter");
  const Path name = model.has_filename() ? model : model.parent_path();
  const std::string method = source.model().lora ? "LoRA" : "full";
  write_text(
      path,
      scaling_chart(
          request, fmt::format("{}, {}, on {}",
                               (source.is_a_lone_config() ? name.stem() : name.filename()).string(),
                               request.job.learns() ? method : options.text("command"),
                               request.hardware.name)));
}

Demand demand_of(const Options& options, const ModelSource& source, Front& front) {
  const HostCollectives alone{no_network()};
  if (options.call().is_among(answering)) {
    std::optional<Prompts> prompts;
    if (options.has("dataset_name"))
      prompts = read_prompts(options, source, front, alone, Front::Split::training);
    return answer_demand(options, source, prompts ? &*prompts : nullptr);
  }
  // Self-play's pairs do not exist yet, and E5's millions of rows need not be read.
  const bool lacks_data =
      options.has("iterations") || (options.has("dataset_file_path") && options.has("max_length"));
  const std::optional<RunData> data =
      lacks_data ? std::nullopt : read_data(options, source, front, alone);
  return step_demand(options, data ? &*data : nullptr, chosen_batch_size(options));
}

// Self-play fits only if its answers do too.
Json with_generation(Plan& steps, const Options& options, Front& front) {
  const Options stage = generation_stage(options);
  const ModelSource source{stage, front};
  const Plan answers =
      Planning{stage, source, answer_demand(stage, source, nullptr), steps.hardware}.plan();
  front.say(plan_text(answers, source.model()));
  if (steps.fits && !answers.fits) steps.advice = answers.all_advice();
  steps.fits = steps.fits && answers.fits;
  return plan_json(answers, source.model());
}

}  // namespace

Json plan_alone(const Options& options, Front& front) {
  const ModelSource source{options, front};
  Demand demand = demand_of(options, source, front);
  const Hardware actual = planned_hardware(options, front);
  const Hardware imagined = with_budgets(actual, options);
  const Planning planning{options, source, std::move(demand), imagined};
  Plan plan = planning.plan();
  const Json generation =
      options.has("iterations") ? with_generation(plan, options, front) : Json{};
  const bool larger =
      imagined.device_bytes > actual.device_bytes || imagined.host_bytes > actual.host_bytes;
  if (larger && !options.has("hardware")) {
    plan.advice.push_back(fmt::format("Only {} of device memory and {} of host RAM are free now.",
                                      size_text(actual.device_bytes),
                                      size_text(actual.host_bytes)));
  }
  if (plan.fits)
    plan.command = command_to_run(options, imagined.device_count, !source.is_a_lone_config());
  front.say(plan_text(plan, source.model()));
  if (options.has("chart")) draw_chart(options, source, planning.request());
  Json result = plan_json(plan, source.model());
  if (!generation.is_null()) result["generation"] = generation;
  return result;
}

}  // namespace longtune
