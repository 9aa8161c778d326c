#include "plan/report.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "core/text.h"
#include "format/lora/summary.h"

namespace longtune {
namespace {

constexpr int plan_format = 1;
constexpr int64_t bar_width = 32;

Json parts_json(const Usage& usage) {
  Json json;
  for (size_t part = 0; part < part_names.size(); ++part) {
    json[std::string{part_names.at(part)}] = usage.parts.at(part);
  }
  return json;
}

Json memory_json(const Usage& usage, Limit limit) {
  return {{"capacity_bytes", limit.allowed},
          {"arena_bytes", usage.bytes()},
          {"reserve_bytes", limit.needed - usage.bytes()},
          {"parts", parts_json(usage)}};
}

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

// A device's, and those of all ranks of the fullest host together.
Footprint memory_of(const Plan& plan) {
  Footprint memory = plan.chosen.needs.footprint;
  for (Usage* usage : {&memory.host, &memory.disk}) {
    for (int64_t& part : usage->parts) part *= plan.hardware.device_count.devices_a_host;
  }
  return memory;
}

// One indented line for each choice.
std::string layout_text(const Layout& layout, Task task, const ModelConfig& model) {
  constexpr std::array<std::string_view, 3> checkpointing{
      "off", "each layer saves its input and its attention output",
      "each layer saves only its input"};
  std::string text;
  for (const auto& [name, axis] : mesh_axes) {
    if (layout.mesh.*axis > 1)
      text += fmt::format("    Split {} ways by {} parallelism.\n", layout.mesh.*axis, name);
  }
  text += fmt::format("    {} up to {}, computed in tiles of {}.\n",
                      task.generates ? "The key-value cache holds" : "A packed sequence holds",
                      counted(layout.sequence_tokens, "token"), grouped(layout.tile_tokens));
  if (task.generates && model.recurrent_layers() > 0) {
    text += fmt::format("    It also holds linear attention's states, for {} at once.\n",
                        counted(layout.cached_sequences(), "sequence"));
  }
  if (layout.learns())
    text += fmt::format("    Gradient checkpointing: {}.\n", name_in(checkpointing, layout.keep));
  for (const Home home : {Home::host, Home::disk}) {
    std::vector<std::string_view> there;
    for (const auto& [name, field] : home_fields) {
      if (layout.homes.*field == home) there.emplace_back(name);
    }
    if (there.empty()) continue;
    text += fmt::format("    Offloaded to {}: {}.\n", home == Home::host ? "host RAM" : "disk",
                        fmt::join(there, ", "));
  }
  if (layout.packs_weights)
    text +=
        "    The frozen weights are also kept packed for the bfloat16 unit, as there is room.\n";
  if (layout.resident_layers > 0) {
    text +=
        fmt::format("    Not offloaded: the last {}.\n", counted(layout.resident_layers, "layer"));
  }
  if (layout.replicated_layers > 0) {
    text += fmt::format("    Replicated, not sharded: {} and the embeddings.{}\n",
                        counted(layout.replicated_layers, "layer"),
                        layout.learns() ? " Their gradients are summed once a step." : "");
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

Json round_json(const RoundPlan& round, const Candidate& chosen) {
  return {{"completions", round.answers},
          {"cache_tokens", round.layout.sequence_tokens},
          {"cache_bytes", round.cache_bytes},
          {"fuller_turn", round.sets_peak ? "generation" : "training"},
          {"generation_seconds", chosen.seconds_generating}};
}

std::string memory_text(const Plan& plan) {
  const Needs& needs = plan.chosen.needs;
  const Footprint memory = memory_of(plan);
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

constexpr int64_t picture_width = 720;
constexpr Span across{90, 630};  // the bars' room
constexpr int64_t heading_height = 70;
constexpr int64_t line_height = 28;

std::string as_markup(std::string_view text) {
  std::string escaped;
  for (const unsigned char letter : text) {
    if (letter == '<' || letter == '>' || letter == '&') {
      escaped += fmt::format("&#{};", int{letter});
    } else {
      escaped += letter < ' ' ? ' ' : static_cast<char>(letter);
    }
  }
  return escaped;
}

std::string label(int64_t x, int64_t y, std::string_view attributes, std::string_view text) {
  return fmt::format("<text x=\"{}\" y=\"{}\"{}>{}</text>\n", x, y, attributes, as_markup(text));
}

// A whole model without LoRA counts as trained, but these plans freeze it.
int64_t quantized_parameters(const Plan& plan, const Architecture& model) {
  return model.partitioned({.frozen = !plan.task.learns})->quantized_parameters();
}

}  // namespace

Json plan_json(const Plan& plan, const Architecture& model) {
  const Needs& needs = plan.chosen.needs;
  const Footprint memory = memory_of(plan);
  Json json{{"format", plan_format},
            {"fits", plan.fits},
            {"devices", plan.hardware.device_count.devices},
            {"length", plan.length},
            {"longest_length", plan.longest_length},
            {"parameters", model.model_parameters()},
            {"active_parameters", model.active_parameters()},
            {"trained_parameters", plan.chosen.layout.learns() ? model.trained_parameters() : 0},
            {"quantized_parameters", quantized_parameters(plan, model)},
            {"layout", layout_json(plan.chosen.layout)},
            {"device", memory_json(memory.device, needs.device)},
            {"host", memory_json(memory.host, needs.host)},
            {"disk", {{"bytes", needs.disk.needed}, {"parts", parts_json(memory.disk)}}},
            {"step_seconds", plan.chosen.seconds},
            {"measured_speeds", plan.hardware.measured.json()},
            {"bfloat16_unit", plan.unit ? Json(plan.unit->name) : Json{}},
            {"reasons", plan.reasons},
            {"advice", plan.all_advice()},
            {"command", plan.command}};
  if (plan.round) json["round"] = round_json(*plan.round, plan.chosen);
  return json;
}

std::string plan_text(const Plan& plan, const Architecture& model) {
  std::string method = model.lora ? fmt::format("LoRA ({} trained parameters) on",
                                                grouped(model.trained_parameters()))
                                  : "full fine-tuning of";
  if (plan.task.generates) method = "generation with";
  if (!plan.task.learns && !plan.task.generates) method = "encoding with";
  std::string text =
      fmt::format("Plan: {} a model of {} parameters, for samples of up to {}. It {}.\n", method,
                  grouped(model.model_parameters()), counted(plan.length, "token"),
                  plan.fits ? "fits" : "does not fit");
  if (const int64_t count = quantized_parameters(plan, model); count > 0)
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
  if (!plan.reasons.empty()) text += "  Why not another layout:\n";
  for (const std::string& reason : plan.reasons) text += "    " + reason + "\n";
  text += fmt::format("  Longest sample that fits: {}.", counted(plan.longest_length, "token"));
  if (!plan.fits) return text;
  text +=
      fmt::format(" Estimated time for {}: {}.", plan.chosen.layout.learns() ? "a step" : "a batch",
                  duration_text(plan.chosen.seconds));
  if (plan.round)
    text +=
        fmt::format(" Generating takes {} of that.", duration_text(plan.chosen.seconds_generating));
  if (plan.unit) text += fmt::format("\n  It runs on this processor's {} unit.", plan.unit->name);
  if (plan.seconds_in_bfloat16) {
    text += fmt::format("\n  With --dtype bfloat16 it would take {}, on this processor's {} unit.",
                        duration_text(*plan.seconds_in_bfloat16),
                        plan.hardware.traits.bfloat16_unit->name);
  }
  const std::string measured = plan.hardware.measured.text();
  text += measured.empty() ? "\n  The estimate uses assumed speeds."
                           : fmt::format(
                                 "\n  Measured on all ranks at once: {}. The estimate's "
                                 "other speeds are assumed.",
                                 measured);
  for (const std::string& line : plan.advice) text += "\n  " + line;
  return plan.command.empty() ? text : text + "\n  To run it:\n    " + plan.command;
}

std::string scaling_chart(const PlanRequest& request, std::string_view title) {
  const std::vector<DeviceCount> device_counts = request.hardware.device_counts_up_to(
      std::max<int64_t>(request.hardware.device_count.devices, 8));
  std::vector<int64_t> lengths;
  for (const DeviceCount& device_count : device_counts) {
    PlanRequest other = request.with(device_count);
    if (!request.job.task.generates) other.choice.mesh.data = 1;
    lengths.push_back(Search{other}.longest_length());
  }

  std::string picture = fmt::format(
      R"(<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {0} {1}" width="{0}" height="{1}" )"
      R"(font-family="sans-serif" font-size="13" fill="#222">)"
      "\n<rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n",
      picture_width, heading_height + line_height * std::ssize(device_counts) + line_height / 2);
  picture += label(16, 28, R"( font-size="16" font-weight="bold")", title);
  picture +=
      label(16, 50, "",
            "The longest sample that fits, in tokens. These figures are planned, not measured.");
  const int64_t longest = std::max<int64_t>(std::ranges::max(lengths), 1);
  for (size_t index = 0; index < device_counts.size(); ++index) {
    const int64_t top = heading_height + line_height * static_cast<int64_t>(index);
    const int64_t width = (across.size() - 20) * lengths[index] / longest;
    const bool is_asked = device_counts[index].devices == request.hardware.device_count.devices;
    picture += label(across.begin - 8, top + 15, R"( text-anchor="end")",
                     counted(device_counts[index].devices, "device"));
    picture += fmt::format("<rect x=\"{}\" y=\"{}\" width=\"{}\" height=\"20\" fill=\"{}\"/>\n",
                           across.begin, top, width, is_asked ? "#1b5fa8" : "#8fb6de");
    picture += label(across.begin + width + 6, top + 15, "",
                     lengths[index] > 0 ? grouped(lengths[index]) : "does not fit");
  }
  return picture + "</svg>\n";
}

}  // namespace longtune
