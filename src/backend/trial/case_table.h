#pragma once

#include "backend/trial/cases.h"

namespace longtune {

inline constexpr DType narrow = DType::bfloat16;
inline constexpr DType wide = DType::float32;

// Llama-3.1-8B's widths.
namespace llama {
inline constexpr int64_t hidden = 4096;
inline constexpr int64_t intermediate = 14'336;
inline constexpr int64_t vocabulary = 128'256;
inline constexpr int64_t heads = 32;
inline constexpr int64_t key_heads = 8;
inline constexpr int64_t head_dim = 128;
}  // namespace llama

// The values that one parameter of a case takes.
template <typename Value>
struct Axis {
  std::vector<Value> self_test;
  std::vector<Value> tests = self_test;
};

// The case `run(trial, values...)`.
Case with_values(auto run, const auto&... values) {
  return [=](Trial& t) { run(t, values...); };
}

struct CaseTable {
  Coverage coverage;
  std::vector<NamedCase> cases;

  void add(const char* kernel, const Case& run) {
    const auto bounded = [run, on_gpu = coverage == Coverage::self_test](Trial& t) {
      if (on_gpu) t.use_gpu_bounds();
      run(t);
    };
    cases.push_back({kernel, bounded});
  }

  // For a fused kernel that attention calls, or that calls attention.
  void add_around_attention(const char* kernel, const Case& run) {
    add(kernel, run);
    cases.back().otherwise = "attention";
  }

  // Adds run(trial, values...) for every combination of the axes' values.
  template <typename Run, typename Value, typename... Others>
  void add(const char* kernel, Run run, const Axis<Value>& axis, const Axis<Others>&... others) {
    for (const Value value : coverage == Coverage::tests ? axis.tests : axis.self_test) {
      const auto with_value = [=](Trial& t, Others... rest) { run(t, value, rest...); };
      add(kernel, with_value, others...);
    }
  }
};

// A part of a quantized matrix that begins `first_lead` values into a block.
struct QuantizedPart {
  Extent shape;
  Code code;
  int64_t block;
  int64_t first_lead = 0;
  int64_t lead_step = 0;

  // Random codes and scales for values of up to 1, in `words` on the host.
  QuantizedMatrix drawn(Trial& t, std::vector<int32_t>& words) const;
};

// A copy that the trial's kernels can read.
QuantizedMatrix placed_in(Trial& t, QuantizedMatrix on_host);

void add_expert_cases(CaseTable& table);
void add_real_expert_cases(CaseTable& table, int64_t tokens);
void add_delta_cases(CaseTable& table);
void add_real_delta_cases(CaseTable& table, int64_t tokens);
void add_quantized_cases(CaseTable& table);
void add_real_quantized_cases(CaseTable& table, int64_t tokens);
void add_moment_cases(CaseTable& table);
void add_real_moment_cases(CaseTable& table, int64_t tokens);
void add_matmul_cases(CaseTable& table);
void add_attention_cases(CaseTable& table);
// Of the matmul and of attention.
void add_real_matmul_cases(CaseTable& table, int64_t tokens);

}  // namespace longtune
