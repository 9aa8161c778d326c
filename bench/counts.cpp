// Prints what a rehearsal counts in one step of Llama-3.1-8B on a sample for each card.
// No GPU is needed. A launch is a call of the back end, of which attention's are several kernels.

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "plan/planner.h"

namespace longtune {
namespace {

constexpr int64_t sample_tokens = 8192;

ModelConfig llama() {
  const Json config{{"model_type", "llama"},   {"vocab_size", 128256},
                    {"hidden_size", 4096},     {"intermediate_size", 14336},
                    {"num_hidden_layers", 32}, {"num_attention_heads", 32},
                    {"num_key_value_heads", 8}};
  return read_model_config({config, "Llama-3.1-8B"});
}

void count(std::string_view title, const std::optional<Lora>& lora, std::string_view machine) {
  const Architecture model{llama(), lora};
  const Hardware hardware = named_hardware(machine);
  const std::vector<int64_t> lengths(static_cast<size_t>(hardware.device_count.devices),
                                     sample_tokens);
  const Job job{.model = model,
                .workload = {.length = sample_tokens,
                             .step_tokens = sample_tokens * std::ssize(lengths),
                             .typical_step = lengths},
                .precision = {.narrow = DType::bfloat16, .frozen = DType::bfloat16}};
  const Plan plan = make_plan({.job = job, .hardware = hardware});
  const Tally step =
      rehearse(job, plan.chosen.layout, hardware.traits, lengths, hardware.first_rank()).step;
  fmt::print(
      "{} on {}: {:.0f} launches, {:.0f} GB through kernels, {:.3g} MB to and from the host, "
      "{:.0f} host waits, an estimated {:.2f} s\n",
      title, machine, step.launches, step.kernel_bytes / 1e9, step.copied_bytes / 1e6,
      step.host_waits, plan.chosen.seconds);
}

}  // namespace
}  // namespace longtune

int main() try {
  longtune::count("LoRA", longtune::Lora{16, 32, 0.05, false, {"q_proj", "v_proj"}}, "H100");
  longtune::count("Full", {}, "4xH100");
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
