#include "run/backends.h"

#include "backend/cpu/cpu_backend.h"
#include "backend/cuda/cuda_backend.h"
#include "backend/cuda_driver.h"
#include "core/error.h"
#include "diagnose/card_record.h"
#include "plan/machine.h"

namespace longtune {
namespace {

using BackendPointer = std::unique_ptr<Backend>;

bool on_gpu(const Options& options) { return options.text("device") == "cuda"; }
bool own_kernels(const Options& options) { return options.text("backend") != "torch"; }

int chosen_threads(const Options& options) {
  return static_cast<int>(options.optional_integer("threads").value_or(usable_threads()));
}

BackendPointer open_torch_backend(const Options& options, Front& front) {
  const SharedLibrary library{front.torch_library()};
  return BackendPointer{
      library.function<Backend*(int)>("longtune_make_torch_backend")(chosen_threads(options))};
}

BackendPointer open_untested(const Options& options, Front& front) {
  if (!on_gpu(options)) {
    return own_kernels(options) ? make_cpu_backend(chosen_threads(options))
                                : open_torch_backend(options, front);
  }
  const CudaRequest request{0, own_kernels(options), cache_folder(),
                            [&front](std::string_view text) { front.warn(text); }};
  const SharedLibrary library{front.torch_library()};
  return BackendPointer{
      library.function<Backend*(const CudaRequest&)>("longtune_make_cuda_backend")(request)};
}

// `record` lists the fused kernels that are not in use.
std::vector<Finding> test(Backend& backend, CardRecord record, const Options& options,
                          Front& front) {
  const std::optional<Card> card = backend.card();
  std::vector<Finding> findings = self_test(backend, *open_torch_backend(options, front));
  record.passed = findings.empty() || findings.back().cured;
  for (const Finding& finding : findings) {
    if (finding.was_fused) record.failed_fused.insert(finding.kernel);
  }
  if (card) record.write(*card, own_kernels(options));
  if (record.passed) return findings;

  const Finding& last = findings.back();
  fail(Failure::machine, "The self-test of {} failed on the {}: {}. {}", last.kernel,
       card ? card->name + " (" + card->software + ")" : "CPU", last.fault,
       last.was_fused
           ? "Run again, and its plain form is used from the start."
           : "Training here would be wrong. Try another device, driver or PyTorch build.");
}

void warn_of_plain_form(Front& front, std::string_view kernel) {
  front.warn(
      fmt::format("The fused kernel {} failed the self-test here, so its plain form is used, "
                  "which is slower. longtune doctor --self_test tries it again.",
                  kernel));
}

}  // namespace

void settle_device(Options& options) {
  if (options.text("device") == "auto") {
    const bool gpu =
        options.command() != Command::merge && cuda::Driver::has_gpu(cuda::driver_library);
    options.settle("device", gpu ? "cuda" : "cpu");
  }
  if (options.text("dtype") == "auto") {
    const bool narrow = on_gpu(options) || options.flag("bf16");
    options.settle("dtype", name_of(narrow ? DType::bfloat16 : DType::float32));
  }
  if (on_gpu(options) && options.text("dtype") != name_of(DType::bfloat16)) {
    refuse(
        "--dtype float32 is not supported on a GPU, where flash attention needs bfloat16; trained "
        "weights have float32 masters all the same. Leave the option out, or use --device cpu.");
  }
}

BackendPointer open_backend(const Options& options, Front& front) {
  BackendPointer backend = open_untested(options, front);
  const std::optional<Card> card = backend->card();
  if (!card) return backend;
  const CardRecord record = CardRecord::read(*card, own_kernels(options));
  for (const std::string& kernel : record.failed_fused) {
    if (backend->stop_fusing(kernel)) warn_of_plain_form(front, kernel);
  }
  if (record.passed) {
    warm_up(*backend);
    return backend;
  }
  front.say(
      fmt::format("Testing the kernels on the {}, once for this card and driver.", card->name));
  for (const Finding& finding : test(*backend, record, options, front)) {
    warn_of_plain_form(front, finding.kernel);
  }
  return backend;
}

std::pair<BackendPointer, std::vector<Finding>> open_and_test(const Options& options,
                                                              Front& front) {
  BackendPointer backend = open_untested(options, front);
  std::vector<Finding> findings = test(*backend, {}, options, front);
  return {std::move(backend), std::move(findings)};
}

Hardware this_hardware(const Options& options, Backend& backend) {
  const std::optional<Card> card = backend.card();
  return card ? this_gpu(*card, backend.traits())
              : this_cpu(chosen_threads(options), backend.traits());
}

}  // namespace longtune
