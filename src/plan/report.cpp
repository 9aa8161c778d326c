#include "plan/report.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "core/text.h"

namespace longtune {
namespace {

constexpr int plan_format = 1;
constexpr int64_t bar_width = 32;

Json memory_json(const Usage& usage, int64_t capacity, int64_t reserve) {
  Json json{
      {"capacity_bytes", capacity}, {"arena_bytes", usage.bytes()}, {"reserve_bytes", reserve}};
  for (size_t part = 0; part < part_names.size(); ++part) {
    json["parts"][std::string{part_names.at(part)}] = usage.parts.at(part);
  }
  return json;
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

// All ranks of the fullest host together.
Usage host_usage(const Plan& plan) {
  Usage usage = plan.footprint.host;
  for (int64_t& part : usage.parts) part *= plan.hardware.devices_a_host;
  return usage;
}

int64_t host_reserve(const Plan& plan) { return plan.reserve.host * plan.hardware.devices_a_host; }

std::string layout_text(const Layout& layout) {
  constexpr std::array<std::string_view, 3> kept{"everything", "their inputs and attention",
                                                 "only their inputs"};
  std::vector<std::string_view> on_host;
  for (const auto& [name, field] : home_fields) {
    if (layout.homes.*field == Home::host) on_host.emplace_back(name);
  }
  std::string mesh;
  for (const auto& [name, axis] : mesh_axes) {
    if (layout.mesh.*axis > 1) mesh += fmt::format("{} parallel {}; ", name, layout.mesh.*axis);
  }
  return fmt::format("{}rows of {} in tiles of {}; layers keep {}{}{}", mesh,
                     counted(layout.row_tokens, "token"), grouped(layout.tile_tokens),
                     name_in(kept, layout.keep),
                     on_host.empty() ? "" : "; on the host: ", fmt::join(on_host, ", "));
}

}  // namespace

Json plan_json(const Plan& plan, const Architecture& model) {
  const Hardware& hardware = plan.hardware;
  return {
      {"format", plan_format},
      {"fits", plan.fits},
      {"devices", hardware.devices},
      {"length", plan.length},
      {"longest_length", plan.longest_length},
      {"parameters", model.model_parameters()},
      {"trained_parameters", model.trained_parameters()},
      {"layout", layout_json(plan.layout)},
      {"device", memory_json(plan.footprint.device, hardware.device_bytes, plan.reserve.device)},
      {"host", memory_json(host_usage(plan), hardware.host_bytes, host_reserve(plan))},
      {"disk", {{"bytes", 0}}},
      {"step_seconds", plan.step_seconds},
      {"advice", plan.advice}};
}

std::string plan_text(const Plan& plan, const Architecture& model) {
  const Footprint memory{plan.footprint.device, host_usage(plan)};
  int64_t largest = plan.reserve.device;
  for (const Usage& usage : {memory.device, memory.host}) {
    largest = std::max(largest, *std::max_element(usage.parts.begin(), usage.parts.end()));
  }
  std::string text = fmt::format(
      "Plan: {} {} parameters, samples of up to {}. It {}.\n",
      model.lora ? fmt::format("LoRA of {} on", grouped(model.trained_parameters())) : "all",
      grouped(model.model_parameters()), counted(plan.length, "token"),
      plan.fits ? "fits" : "does not fit");
  text += fmt::format(
      "  {} ({}): {} of {}\n",
      plan.hardware.devices == 1 ? "Device" : "Each of " + counted(plan.hardware.devices, "device"),
      plan.hardware.name, size_text(memory.device.bytes() + plan.reserve.device),
      size_text(plan.hardware.device_bytes));
  text += chart(memory.device, largest) + bar_line("reserve", plan.reserve.device, largest);
  text += fmt::format("  Host: {}, and {} for the interpreter\n", size_text(memory.host.bytes()),
                      size_text(host_reserve(plan)));
  if (plan.layout.homes != Homes{}) text += chart(memory.host, largest);
  text += fmt::format("  Layout: {}\n", layout_text(plan.layout));
  text += fmt::format("  Longest sample that fits: {}.", counted(plan.longest_length, "token"));
  if (!plan.fits) return text;
  text += fmt::format(" Estimated time for a step: {}.", duration_text(plan.step_seconds));
  for (const std::string& line : plan.advice) text += "\n  " + line;
  return text;
}

}  // namespace longtune
