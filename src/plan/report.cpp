#include "plan/report.h"

#include <fmt/format.h>

#include <cmath>

#include "core/text.h"
#include "format/lora/summary.h"

namespace longtune {
namespace {

constexpr int64_t bar_width = 32;

std::string bar_line(std::string_view name, int64_t bytes, int64_t largest) {
  if (bytes == 0) return "";
  const double share = static_cast<double>(bytes) / static_cast<double>(largest);
  std::string bar;
  for (int64_t cell = std::llround(share * bar_width); cell > 0; --cell) bar += "█";
  return fmt::format("    {:<20}{:>10}  {}\n", name, size_text(bytes), bar.empty() ? "▏" : bar);
}

std::string chart(const Usage& usage, int64_t largest, bool shows_cache = false) {
  const std::array<std::string_view, part_names.size()> labels{
      "weights",           "gradients",
      "optimizer state",   shows_cache ? "key-value cache" : "activations",
      "attention buffers", "transfer buffers",
      "temporary tensors"};
  std::string text;
  for (size_t part = 0; part < labels.size(); ++part) {
    text += bar_line(labels.at(part), usage.parts.at(part), largest);
  }
  return text;
}

std::string mesh_text(const Mesh& mesh) {
  constexpr std::array<std::string_view, mesh_axes.size()> shares{
      "takes its own samples", "takes a part of every sample's tokens",
      "holds a part of every layer's matrices", "runs some of the layers"};
  std::string text;
  for (size_t index = 0; index < mesh_axes.size(); ++index) {
    const auto& [name, axis] = mesh_axes.at(index);
    if (mesh.*axis == 1) continue;
    text +=
        fmt::format("    {}-way {} parallelism: each {} {}.\n", mesh.*axis, name,
                    mesh.*axis == mesh.devices() ? "device" : "group of devices", shares.at(index));
  }
  return text;
}

std::string offloading_text(const Layout& layout) {
  constexpr std::array<std::string_view, home_fields.size()> tensors{
      "weights", "gradients", "optimizer state", "activations", "attention buffers"};
  std::string text;
  for (const Home home : {Home::host, Home::disk}) {
    std::vector<std::string_view> there;
    for (size_t index = 0; index < home_fields.size(); ++index) {
      if (layout.homes.*home_fields.at(index).second == home) there.push_back(tensors.at(index));
    }
    if (there.empty()) continue;
    text += fmt::format("    Offloaded to {}: {}.\n", home == Home::host ? "host RAM" : "disk",
                        fmt::join(there, ", "));
  }
  if (layout.resident_layers == 0) return text;
  return text + fmt::format("    Not offloaded: the last {}, for which the device has room.\n",
                            counted(layout.resident_layers, "layer"));
}

// One indented line for each choice.
std::string layout_text(const Layout& layout, Task task, const ModelConfig& model) {
  constexpr std::array<std::string_view, 3> checkpointing{
      "off", "on. Each layer saves its input and its attention output, and recomputes the rest",
      "on. Each layer saves only its input, and recomputes the rest"};
  std::string text = mesh_text(layout.mesh);
  text += fmt::format(
      "    {} up to {}. A device computes {} at a time (a tile).\n",
      task.generates ? "The key-value cache holds" : "Samples are packed into sequences of",
      counted(layout.sequence_tokens, "token"), grouped(layout.tile_tokens));
  if (task.generates && model.recurrent_layers() > 0) {
    text += fmt::format("    The cache also holds linear attention's states, for {} at once.\n",
                        counted(layout.cached_sequences(), "sequence"));
  }
  if (layout.learns())
    text += fmt::format("    Gradient checkpointing: {}.\n", name_in(checkpointing, layout.keep));
  text += offloading_text(layout);
  if (layout.packs_weights)
    text +=
        "    The frozen weights are also kept packed for the bfloat16 unit, as there is room.\n";
  if (layout.replicated_layers > 0) {
    text +=
        fmt::format("    Replicated, not sharded: {} and the embeddings.{}\n",
                    counted(layout.replicated_layers, "layer"),
                    layout.learns() ? " Their gradients are summed once a step, as in DDP." : "");
  } else if (!task.generates && layout.mesh.data * layout.mesh.context > 1) {
    text += "    The weights are sharded, as in ZeRO-3.\n";
  }
  return text;
}

std::string round_text(const RoundPlan& round, const ModelConfig& model) {
  const Layout& layout = round.layout;
  const Mesh& mesh = layout.mesh;
  std::string text = fmt::format(
      "  Generating a round of {}, with the weights that training holds:\n"
      "    The key-value cache takes the place of the gradients and activations. The chart shows "
      "{}, which needs more.\n"
      "    The cache takes {}{}, and holds {}: {} of the greatest length.\n",
      counted(round.answers, "completion"), round.sets_peak ? "generation" : "training",
      size_text(round.cache_bytes), mesh.devices() > 1 ? " on the fullest device" : "",
      counted(layout.sequence_tokens, "token"), counted(layout.cached_windows, "sequence"));
  if (mesh.data > 1) {
    text += fmt::format(
        "    Each of the {} data-parallel ranks has such a cache, for its own prompts.\n",
        mesh.data);
  }
  if (mesh.pipeline > 1) {
    text +=
        fmt::format("    The {} context-parallel ranks divide a cache by layers.\n", mesh.pipeline);
  }
  if (mesh.data * mesh.pipeline > 1 && layout.replicated_layers < model.layer_count())
    text += "    The sharded layers are gathered for every generated token.\n";
  if (layout.homes.weights != Home::device && layout.resident_layers < model.layer_count())
    text += "    The offloaded weights are fetched for every generated token.\n";
  return text;
}

std::string memory_text(const Plan& plan) {
  const Needs& needs = plan.chosen.needs;
  const Footprint memory = plan.memory();
  const DeviceCount device_count = plan.hardware.device_count;
  int64_t largest = needs.reserve.device;
  for (const Usage& usage : {memory.device, memory.host, memory.disk}) {
    largest = std::max(largest, std::ranges::max(usage.parts));
  }
  const auto heading = [](std::string_view place, Limit limit) {
    return fmt::format("  {}: {} of {}", place, size_text(limit.needed), size_text(limit.allowed));
  };
  const bool shows_cache = plan.task.generates || (plan.round && plan.round->sets_peak);
  const std::string devices =
      device_count.devices == 1 ? "Device" : "Each of " + counted(device_count.devices, "device");
  std::string text = heading(fmt::format("{} ({})", devices, plan.hardware.name), needs.device) +
                     "\n" + chart(memory.device, largest, shows_cache) +
                     bar_line("reserve (estimated)", needs.reserve.device, largest);
  text +=
      heading(device_count.devices > device_count.devices_a_host ? "RAM of each host" : "Host RAM",
              needs.host);
  text += fmt::format("{}, including {} for Python\n",
                      plan.hardware.host_is_assumed ? " (assumed; see --host_memory)" : "",
                      size_text(needs.host.needed - memory.host.bytes()));
  if (plan.chosen.layout.homes != Homes{}) text += chart(memory.host, largest);
  if (plan.hardware.is_cpu()) {
    const int64_t ram = needs.host.needed + device_count.devices_a_host * needs.device.needed;
    text += fmt::format(
        "  Total RAM: {}. In a CPU run the device's memory is RAM too, and is limited by "
        "--device_memory, not by --host_memory.\n",
        size_text(ram));
  }
  if (needs.disk.needed == 0) return text;
  return text + fmt::format("  Disk: {} of free space is needed\n", size_text(needs.disk.needed)) +
         chart(memory.disk, largest);
}

std::string total_text(const Plan& plan) {
  const RunTime& time = plan.time;
  const bool learns = plan.task.learns;
  std::string text =
      fmt::format("\n  Estimated time for {}: {}", learns ? "the whole run" : "all rows",
                  duration_text(time.total_seconds()));
  if (!learns) return text + ", without loading the model.";
  text += ", without loading and saving. That is " + counted(time.steps, "step");
  if (time.total_seconds() > time.seconds_in_steps())
    text += fmt::format(" ({})", duration_text(time.seconds_in_steps()));
  if (time.reference_seconds > 0)
    text += fmt::format(", the reference model's pass ({})", duration_text(time.reference_seconds));
  if (time.evaluation_seconds > 0) {
    text += fmt::format(", {} ({})", counted(time.evaluations, "evaluation"),
                        duration_text(time.evaluation_seconds));
  }
  return text + ".";
}

// Each line starts with its line break.
std::string time_text(const Plan& plan) {
  const RunTime& time = plan.time;
  std::string text =
      fmt::format("\n  Estimated time for {}: {}{}, or {} {}.",
                  plan.task.learns ? "a step" : "a batch", duration_text(time.step_seconds),
                  time.steps > 1 ? " on average" : "", figure_text(time.tokens_per_second),
                  plan.task.generates ? "new tokens a second, counting the time to read prompts"
                                      : "tokens a second");
  if (plan.round)
    text += fmt::format(" Generating takes {} of a step.", duration_text(time.seconds_generating));
  if (plan.unit) text += fmt::format("\n  It runs on this processor's {} unit.", plan.unit->name);
  if (plan.seconds_in_bfloat16) {
    text += fmt::format("\n  With --dtype bfloat16 it would take {}, on this processor's {} unit.",
                        duration_text(*plan.seconds_in_bfloat16),
                        plan.hardware.traits.bfloat16_unit->name);
  }
  if (time.steps > 0) text += total_text(plan);
  if (const auto cost = plan.cost_per_million_tokens()) {
    text += fmt::format(
        "\n  Estimated cost at {} an hour: {}{} for a million tokens.", *plan.price_per_hour,
        plan.cost() ? figure_text(*plan.cost()) + " in all, and " : "", figure_text(*cost));
  }
  for (const std::string& note : time.notes) text += "\n  " + note;
  return text + "\n  " + speeds_text(plan.hardware);
}

std::string method_text(Task task, const Architecture& model) {
  if (task.generates) return "generation with";
  if (!task.learns) return task.head == Task::Head::pooling ? "encoding with" : "evaluation of";
  if (!model.lora) return "full fine-tuning of";
  return fmt::format("LoRA ({} trained parameters) on", grouped(model.trained_parameters()));
}

}  // namespace

std::string figure_text(double value) {
  if (value >= 100) return grouped(std::llround(value));
  return value >= 0.1 ? fmt::format("{:.2f}", value) : fmt::format("{:.2g}", value);
}

std::string speeds_text(const Hardware& hardware) {
  const std::string measured = hardware.measured.text();
  std::string text = hardware.is_cpu()
                         ? "Times are estimates, from assumed speeds of a processor."
                         : "GPU times are estimates, from the maker's figures and assumed "
                           "efficiencies. None has been checked on a GPU.";
  if (measured.empty()) return text;
  return fmt::format("{} Measured on all ranks at once: {}.", text, measured);
}

std::string job_text(const Plan& plan, const Architecture& model) {
  return fmt::format("Plan: {} a model of {} parameters, for samples of up to {}",
                     method_text(plan.task, model), grouped(model.model_parameters()),
                     counted(plan.length, "token"));
}

std::string plan_text(const Plan& plan, const Architecture& model) {
  std::string text =
      fmt::format("{}. It {}.\n", job_text(plan, model), plan.fits ? "fits" : "does not fit");
  if (const int64_t count = plan.quantized_parameters(model); count > 0)
    text += fmt::format("  {} of those parameters are quantized in memory.\n", grouped(count));
  if (const ExpertsSpec* experts = model.config.experts()) {
    text += fmt::format("  Each token uses {} of a layer's {} experts, and {} parameters in all.\n",
                        experts->chosen, experts->count, grouped(model.active_parameters()));
  }
  if (model.lora && deserves_lora_summary(model.config)) {
    text += fmt::format(
        "  {}\n", lora_summary(*model.lora, model.lora_sites(), model.config, plan.task.learns));
  }
  text += memory_text(plan) + (plan.fits ? "  Layout:\n" : "  The layout that comes closest:\n") +
          layout_text(plan.chosen.layout, plan.task, model.config);
  if (plan.round) text += round_text(*plan.round, model.config);
  if (!plan.reasons.empty()) text += "  Why this layout:\n";
  for (const std::string& reason : plan.reasons) text += "    " + reason + "\n";
  text += fmt::format("  Longest sample that fits: {}.", counted(plan.longest_length, "token"));
  if (!plan.fits) return text;
  text += time_text(plan);
  for (const std::string& line : plan.advice) text += "\n  " + line;
  return plan.command.empty() ? text : text + "\n  To run it:\n    " + plan.command;
}

}  // namespace longtune
