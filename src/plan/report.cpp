#include "plan/report.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "core/text.h"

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
  return fmt::format("    {:<12}{:>10}  {}\n", name, size_text(bytes), bar.empty() ? "▏" : bar);
}

std::string chart(const Usage& usage, int64_t largest) {
  std::string text;
  for (size_t part = 0; part < part_names.size(); ++part) {
    text += bar_line(part_names.at(part), usage.parts.at(part), largest);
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

std::string layout_text(const Layout& layout, Task task) {
  constexpr std::array<std::string_view, 4> kept{"everything", "their inputs and attention",
                                                 "only their inputs", "nothing"};
  std::string text;
  for (const auto& [name, axis] : mesh_axes) {
    if (layout.mesh.*axis > 1) text += fmt::format("{} parallel {}; ", name, layout.mesh.*axis);
  }
  const std::string row = counted(layout.row_tokens, "token");
  const std::string tile = grouped(layout.tile_tokens);
  text += task == Task::generation ? fmt::format("a cache of {}, filled in tiles of {}", row, tile)
                                   : fmt::format("rows of {} in tiles of {}; layers keep {}", row,
                                                 tile, name_in(kept, layout.keep));
  for (const Home home : {Home::host, Home::disk}) {
    std::vector<std::string_view> there;
    for (const auto& [name, field] : home_fields) {
      if (layout.homes.*field == home) there.emplace_back(name);
    }
    if (there.empty()) continue;
    text += fmt::format("; on the {}: {}", name_in(home_names, home), fmt::join(there, ", "));
  }
  if (layout.resident_layers > 0) {
    text +=
        fmt::format("; all of the last {} on the device", counted(layout.resident_layers, "layer"));
  }
  return text;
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
  const std::string devices =
      device_count.devices == 1 ? "Device" : "Each of " + counted(device_count.devices, "device");
  std::string text = heading(fmt::format("{} ({})", devices, plan.hardware.name), needs.device) +
                     "\n" + chart(memory.device, largest) +
                     bar_line("reserve", needs.reserve.device, largest);
  text += heading(device_count.devices > device_count.devices_a_host ? "Each host" : "Host",
                  needs.host);
  text += fmt::format("{}, with {} for Python\n",
                      plan.hardware.host_is_assumed ? " (assumed; see --host_memory)" : "",
                      size_text(needs.host.needed - memory.host.bytes()));
  if (plan.chosen.layout.homes != Homes{}) text += chart(memory.host, largest);
  if (plan.hardware.is_cpu()) {
    const int64_t ram = needs.host.needed + device_count.devices_a_host * needs.device.needed;
    text += fmt::format(
        "  RAM in all: {}. On a CPU, --host_memory does not cover the device's part: "
        "--device_memory does.\n",
        size_text(ram));
  }
  if (needs.disk.needed == 0) return text;
  return text + fmt::format("  Disk: {}, which must be free\n", size_text(needs.disk.needed)) +
         chart(memory.disk, largest);
}

}  // namespace

Json plan_json(const Plan& plan, const Architecture& model) {
  const Needs& needs = plan.chosen.needs;
  const Footprint memory = memory_of(plan);
  return {{"format", plan_format},
          {"fits", plan.fits},
          {"devices", plan.hardware.device_count.devices},
          {"length", plan.length},
          {"longest_length", plan.longest_length},
          {"parameters", model.model_parameters()},
          {"trained_parameters", plan.chosen.layout.learns() ? model.trained_parameters() : 0},
          {"layout", layout_json(plan.chosen.layout)},
          {"device", memory_json(memory.device, needs.device)},
          {"host", memory_json(memory.host, needs.host)},
          {"disk", {{"bytes", needs.disk.needed}, {"parts", parts_json(memory.disk)}}},
          {"step_seconds", plan.chosen.seconds},
          {"reasons", plan.reasons},
          {"advice", plan.all_advice()},
          {"command", plan.command}};
}

std::string plan_text(const Plan& plan, const Architecture& model) {
  std::string method =
      model.lora ? fmt::format("LoRA of {} on", grouped(model.trained_parameters())) : "all";
  if (plan.task == Task::generation) method = "answers from";
  if (plan.task == Task::encoding) method = "vectors from";
  std::string text = fmt::format("Plan: {} {} parameters, samples of up to {}. It {}.\n", method,
                                 grouped(model.model_parameters()), counted(plan.length, "token"),
                                 plan.fits ? "fits" : "does not fit");
  text +=
      memory_text(plan) + fmt::format("  Layout: {}\n", layout_text(plan.chosen.layout, plan.task));
  for (const std::string& reason : plan.reasons) text += "    " + reason + "\n";
  text += fmt::format("  Longest sample that fits: {}.", counted(plan.longest_length, "token"));
  if (!plan.fits) return text;
  text +=
      fmt::format(" Estimated time for {}: {}.", plan.chosen.layout.learns() ? "a step" : "a batch",
                  duration_text(plan.chosen.seconds));
  for (const std::string& line : plan.advice) text += "\n  " + line;
  return plan.command.empty() ? text : text + "\n  To run it:\n    " + plan.command;
}

}  // namespace longtune
