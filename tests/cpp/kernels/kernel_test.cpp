#include "kernels/kernel_test.h"

#include <fmt/format.h>
#include <hwy/targets.h>

#include <cmath>
#include <vector>

#include "backend/cpu/cpu_backend.h"
#include "backend/torch/torch_backend.h"

namespace longtune {
namespace {

using Results = std::vector<Trial::Result>;

std::vector<Subject> subjects() {
  std::vector<Subject> all{{"torch", [] { return make_torch_backend(1); }}};
  const int64_t supported = hwy::SupportedTargets();
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    // Better targets have lower bits. The worse ones stay, for a target that was not compiled.
    const int64_t allowed = supported & -target;
    for (const int threads : {1, 3}) {
      const auto make = [allowed, threads] {
        hwy::SetSupportedTargetsForTest(allowed);
        return make_cpu_backend(threads);
      };
      all.push_back({fmt::format("cpu_{}_threads_{}", hwy::TargetName(target), threads), make});
    }
  }
  return all;
}

Results run_on(Backend& backend, Trial::Form form, const std::function<void(Trial&)>& run) {
  Trial trial{backend, form};
  run(trial);
  return trial.results();
}

bool same(double actual, double expected) {
  return actual == expected || (std::isnan(actual) && std::isnan(expected));
}

bool close(double actual, double expected, DType dtype, Sum sum) {
  if (sum.terms == exact.terms || !std::isfinite(expected)) {
    return same(actual, stored_as(dtype, expected));
  }
  return std::abs(actual - expected) <= tolerance(expected, dtype, sum);
}

std::string describe(const Results& results) {
  std::string text = "The case's tensors:";
  for (size_t i = 0; i < results.size(); ++i) {
    const Trial::Result& result = results[i];
    text += fmt::format("\n  {}: {} [{}, {}]", i, name_of(result.dtype), result.shape.rows,
                        result.shape.columns);
  }
  return text;
}

// The first thing wrong with one tensor, or nothing.
std::string fault_in(const Trial::Result& contiguous, const Trial::Result& strided,
                     const Trial::Result& reference) {
  if (!contiguous.guards_intact || !strided.guards_intact) return "its guards were overwritten";
  const auto columns = static_cast<size_t>(reference.shape.columns);
  for (size_t i = 0; i < reference.values.size(); ++i) {
    const double actual = contiguous.values[i];
    if (!close(actual, reference.values[i], reference.dtype, reference.sum)) {
      return fmt::format("[{}, {}] is {}, and the reference has {}", i / columns, i % columns,
                         actual, reference.values[i]);
    }
    if (!same(strided.values[i], actual)) {
      return fmt::format("[{}, {}] is {} when contiguous and {} when strided", i / columns,
                         i % columns, actual, strided.values[i]);
    }
  }
  return {};
}

}  // namespace

Kernel::Kernel() : reference_(make_torch_backend(1)), subject_(GetParam().make()) {
  const int64_t bytes = subject_->traits().workspace_bytes;
  workspace_ = subject_->allocate(Space::device, bytes);
  const Tensor workspace{Space::device, workspace_.address, DType::byte, 1, bytes};

  // All ones are NaN in every type, which shows a kernel that counts on a clean workspace.
  const std::vector<uint8_t> ones(bytes, UINT8_MAX);
  subject_->wait(subject_->copy(workspace, Tensor::on_host(ones.data(), DType::byte, 1, bytes)));
  subject_->finish();
  subject_->set_workspace(workspace);
}

void Kernel::check(const Case& run) {
  if (HasFailure()) return;
  const Results reference = run_on(*reference_, Trial::Form::reference, run);
  const Results contiguous = run_on(*subject_, Trial::Form::contiguous, run);
  const Results strided = run_on(*subject_, Trial::Form::strided, run);
  for (size_t i = 0; i < reference.size(); ++i) {
    const std::string fault = fault_in(contiguous[i], strided[i], reference[i]);
    ASSERT_TRUE(fault.empty()) << "Tensor " << i << ": " << fault << ".\n" << describe(reference);
  }
}

Results Kernel::run_on_subject(const Case& run) {
  return run_on(*subject_, Trial::Form::strided, run);
}

INSTANTIATE_TEST_SUITE_P(, Kernel, testing::ValuesIn(subjects()),
                         testing::PrintToStringParamName());

}  // namespace longtune
