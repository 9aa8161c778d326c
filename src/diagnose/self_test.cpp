#include "diagnose/self_test.h"

#include "diagnose/self_test_cases.h"

namespace longtune {
namespace {

std::string fault_of(Backend& subject, const Case& run, const Results& expected) {
  try {
    return first_fault(run_case(subject, Trial::Form::contiguous, run), expected);
  } catch (const std::exception& error) {
    const std::string_view message = error.what();  // PyTorch's go on with a stack trace.
    return std::string{message.substr(0, message.find('\n'))};
  }
}

}  // namespace

std::vector<Finding> self_test(Backend& subject, Backend& reference) {
  const Memory workspace = lend_workspace(subject);
  std::vector<Finding> findings;
  for (const NamedCase& test : self_test_cases()) {
    const Results expected = run_case(reference, Trial::Form::reference, test.run);
    Finding finding{test.kernel, fault_of(subject, test.run, expected)};
    if (finding.fault.empty()) continue;
    finding.was_fused = subject.stop_fusing(test.kernel);
    finding.cured = finding.was_fused && fault_of(subject, test.run, expected).empty();
    findings.push_back(finding);
    if (!finding.cured) break;
  }
  return findings;
}

void warm_up(Backend& backend) {
  const Memory workspace = lend_workspace(backend);
  for (const NamedCase& test : self_test_cases()) {
    run_case(backend, Trial::Form::contiguous, test.run);
  }
}

}  // namespace longtune
