#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/text.h"
#include "run/backends.h"
#include "run/commands.h"

namespace longtune {
namespace {

constexpr int doctor_format = 1;

Json problem(std::string_view cause, std::string_view message, std::string_view fix) {
  return {{"cause", cause}, {"message", message}, {"fix", fix}};
}

void examine(Json& report, const Options& options, Front& front) {
  std::unique_ptr<Backend> backend;
  std::vector<Finding> findings;
  if (options.flag("self_test")) {
    std::tie(backend, findings) = open_and_test(options, front);
  } else {
    backend = open_backend(options, front);
  }
  const Hardware hardware = this_hardware(options, *backend);
  report["devices"].push_back({{"kind", options.text("device")},
                               {"name", hardware.name},
                               {"capacity_bytes", hardware.device_bytes}});
  front.say(fmt::format("{}: {} may be used.", hardware.name, size_text(hardware.device_bytes)));

  for (const Finding& finding : findings) {
    const std::string message =
        fmt::format("The fused kernel {} failed: {}.", finding.kernel, finding.fault);
    report["problems"].push_back(problem(
        "fused_kernel", message, "None is needed: its plain form is used, which is slower."));
    front.say(message + " Its plain form passed, and is used in its place.");
  }
  if (!options.flag("self_test") || !findings.empty()) return;
  if (options.text("backend") == "auto" && backend->traits().plain_row_kernels) {
    report["problems"].push_back(problem("nvrtc", "The fused kernels could not be compiled.",
                                         "Install PyTorch again, which brings NVRTC."));
    return front.say("The self-test ran on plain kernels alone, which passed.");
  }
  front.say("The self-test passed.");
}

}  // namespace

Json doctor(const Options& options, Front& front) {
  Json report{{"format", doctor_format},
              {"ok", true},
              {"devices", Json::array()},
              {"problems", Json::array()}};
  try {
    examine(report, options, front);
  } catch (const Error& error) {
    if (error.failure() != Failure::machine) throw;
    // A message ends with what to do.
    const std::string_view message = error.what();
    const size_t before_fix = message.rfind(". ");
    report["ok"] = false;
    report["problems"].push_back(
        problem("device", message,
                before_fix == std::string_view::npos ? "" : message.substr(before_fix + 2)));
  }
  return report;
}

}  // namespace longtune
