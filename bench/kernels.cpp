// Prints the CPU back end's speed on SmolLM2-135M's shapes, on the experts of
// granite-3.1-1b-a400m and on Qwen3.5's delta rules, as a share of the processor's own float32
// multiply-add peak. That varies from moment to moment on a shared host, so each run of a kernel is
// followed by as long a run at the peak, and the share is the median over these pairs. Kernels that
// memory limits are compared with a copy in the same way.
//
//     kernel_bench [threads = 2] [tokens in a tile = 1024] [part of a name]

#define HWY_TARGET_INCLUDE "../bench/kernels.cpp"  // from src/
#include "backend/cpu/each_target.h"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <functional>
#include <numeric>
#include <optional>
#include <string>
#include <vector>

#include "backend/cpu/bfloat16/unit_choice.h"
#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/thread_pool.h"
#include "backend/cpu/vectors-inl.h"
#include "core/random.h"

HWY_BEFORE_NAMESPACE();
namespace longtune::cpu::HWY_NAMESPACE {

// Keeps the multiply-add units full from registers alone, and returns the operations done.
double saturate() {
  constexpr int64_t rounds = 1 << 15;
  volatile float opaque = 0.5F;
  constexpr int64_t chains = 12;
  Registers<chains> sums;
  for (Floats& sum : sums) sum = splat(opaque);
  const Floats factor = splat(opaque);
  for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
    for (Floats& sum : sums) sum = hn::MulAdd(sum, factor, factor);
  }
  for (const Floats& sum : sums) opaque = hn::GetLane(hn::SumOfLanes(float_tag, sum));
  return 2.0 * rounds * lanes * chains;
}

}  // namespace longtune::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace longtune::cpu {
namespace {

HWY_EXPORT(saturate);

constexpr int64_t hidden = 576;
constexpr int64_t key_width = 192;
constexpr int64_t head_dim = 64;
constexpr int64_t mlp_width = 1536;
constexpr int64_t vocabulary = 49152;
constexpr int64_t lora_rank = 16;
constexpr int64_t sample_tokens = 8192;

namespace granite {
constexpr int64_t hidden = 1024;
constexpr int64_t mlp_width = 512;
constexpr int64_t experts = 32;
constexpr int64_t chosen = 8;
}  // namespace granite

namespace qwen3_5 {
constexpr DeltaHeads smallest{.key_heads = 16, .value_heads = 16, .key_dim = 128, .value_dim = 128};
constexpr DeltaHeads largest{.key_heads = 16, .value_heads = 64, .key_dim = 128, .value_dim = 128};
constexpr int64_t taps = 4;
}  // namespace qwen3_5

struct Types {
  const char* name;
  DType activations;
  DType weights;
  std::optional<Quantization> format = {};  // of experts, in the place of `weights`
};
constexpr Types float32{"float32", DType::float32, DType::float32};
constexpr Types narrow_weights{"bfloat16 weights", DType::float32, DType::bfloat16};
constexpr Types bfloat16{"bfloat16", DType::bfloat16, DType::bfloat16};
constexpr Types nf4{"nf4", DType::float32, DType::int32, Quantization{Code::nf4, 64}};
constexpr Types mxfp4{"mxfp4", DType::bfloat16, DType::int32, Quantization{Code::mxfp4, 32}};

double seconds_of(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>{std::chrono::steady_clock::now() - start}.count();
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

class Peak {
 public:
  explicit Peak(int threads) : pool_(threads), operations_(HWY_DYNAMIC_DISPATCH(saturate)()) {}

  // Operations a second, sustained for about so many.
  double flops(double operations) {
    const int64_t tasks =
        round_up(1 + static_cast<int64_t>(operations / operations_), pool_.threads());
    return static_cast<double>(tasks) * operations_ / seconds_of([&] {
             pool_.run(tasks, [](int64_t, int) { HWY_DYNAMIC_DISPATCH(saturate)(); });
           });
  }

 private:
  ThreadPool pool_;
  double operations_;  // of one task
};

class Bench {
 public:
  Bench(int threads, int64_t tokens, std::string filter)
      : tokens_(tokens),
        filter_(std::move(filter)),
        peak_(threads),
        backend_(make_cpu_backend(threads, choose_unit(offered_units()).unit)),
        kernels_(backend_->kernels()),
        workspace_(backend_->allocate(Space::device, backend_->traits().workspace_bytes)) {
    backend_->set_workspace({Space::device, workspace_.address, DType::byte, 1, workspace_.bytes});
    fmt::print("{} threads, {} tokens, peak {:.0f} GFLOP/s, bfloat16 unit: {}\n", threads, tokens,
               peak_.flops(threads * 1e11) / 1e9,
               backend_->traits().bfloat16_unit.value_or(UnitTraits{"none"}).name);
  }

  // The three products of a linear layer.
  void linear(const std::string& name, int64_t inputs, int64_t outputs, Types types) {
    const std::string title = fmt::format("{} {}x{} {}", name, outputs, inputs, types.name);
    if (title.find(filter_) == std::string::npos) return;
    const Tensor x = random(tokens_, inputs, types.activations);
    const Tensor y = random(tokens_, outputs, types.activations);
    const Tensor d_x = random(tokens_, inputs, types.activations);
    const Tensor weight = random(outputs, inputs, types.weights);
    const int64_t operations = 2 * tokens_ * weight.size();
    report(title + ": x W'", operations,
           [&] { kernels_.gemm(y, x, transposed(weight), Write::assign, 1); });
    report(title + ": dy W", operations, [&] { kernels_.gemm(d_x, y, weight, Write::assign, 1); });
    if (types.weights == types.activations) {
      const Tensor d_weight = random(outputs, inputs);
      report(title + ": dy' x", operations,
             [&] { kernels_.gemm(d_weight, transposed(y), x, Write::add, 1); });
    }
    buffers_.clear();
  }

  // The same for the rows of all experts.
  void experts(const std::string& name, int64_t inputs, int64_t outputs, Types types) {
    const std::string title = fmt::format("experts {} {}x{} {}", name, outputs, inputs, types.name);
    if (title.find(filter_) == std::string::npos) return;
    const RowGroups groups = uneven_groups();
    const int64_t rows = tokens_ * granite::chosen;
    const Tensor x = random(rows, inputs, types.activations);
    const Tensor y = random(rows, outputs, types.activations);
    const Tensor d_x = random(rows, inputs, types.activations);
    const int64_t height = granite::experts * outputs;
    const GroupedFactor weights =
        types.format ? GroupedFactor{.quantized = quantized(height, inputs, *types.format)}
                     : GroupedFactor{random(height, inputs, types.weights)};
    const int64_t operations = 2 * rows * inputs * outputs;
    report(title + ": x W'", operations,
           [&] { kernels_.grouped_gemm(y, x, transposed(weights), groups, Write::assign, 1); });
    report(title + ": dy W", operations,
           [&] { kernels_.grouped_gemm(d_x, y, weights, groups, Write::assign, 1); });
    if (types.weights == types.activations) {
      const Tensor d_weights = random(height, inputs);
      report(title + ": dy' x", operations,
             [&] { kernels_.add_grouped_products(d_weights, y, x, groups, 1); });
    }
    buffers_.clear();
  }

  // One causal sample, a block at a time. Only the scores that the mask lets through count as work.
  void attention(DType dtype) {
    const std::string title = fmt::format("attention {} tokens {}", sample_tokens, name_of(dtype));
    if (title.find(filter_) == std::string::npos) return;
    const auto queries = [&](DType type = DType::float32) {
      return random(sample_tokens, hidden, type);
    };
    const auto keys = [&](DType type = DType::float32) {
      return random(sample_tokens, key_width, type);
    };
    const AttentionInputs all{queries(dtype), keys(dtype), keys(dtype)};
    const AttentionOutputs merged{queries(), random(sample_tokens, hidden / head_dim)};
    const AttentionGradients sums{queries(), keys(), keys()};
    const Tensor d_values = queries(dtype);
    const auto each_block = [&](const auto& body) {
      for (const Span rows : Parts{{0, sample_tokens}, tokens_}) {
        for (const Span seen : Parts{{0, rows.end}, tokens_}) {
          body(rows, seen,
               AttentionOutputs{merged.values.slice(rows), merged.log_sum_exp.slice(rows)},
               AttentionInputs{all.queries.slice(rows), all.keys.slice(seen),
                               all.values.slice(seen), head_dim, 1 / std::sqrt(head_dim),
                               seen == rows ? Mask{.right = 0} : Mask{}});
        }
      }
    };
    const int64_t product = sample_tokens * (sample_tokens + 1) * hidden;
    report(title + ": forward", 2 * product, [&] {
      each_block([&](Span, Span, auto outputs, auto block) { kernels_.attention(outputs, block); });
    });
    report(title + ": backward", 5 * product, [&] {
      each_block([&](Span rows, Span seen, auto outputs, auto block) {
        kernels_.attention_backward(
            {sums.queries.slice(rows), sums.keys.slice(seen), sums.values.slice(seen)},
            d_values.slice(rows), outputs, block);
      });
    });
    buffers_.clear();
  }

  // The middle of one sample, in heads that forget too little for any token to be skipped. Only the
  // recurrence's own products with the state count as work, each once.
  void delta_rule(DeltaHeads heads, DType dtype) {
    const std::string title =
        fmt::format("delta rule {} heads {}", heads.value_heads, name_of(dtype));
    if (title.find(filter_) == std::string::npos) return;
    const int64_t scratch =
        backend_->traits().delta_scratch_values(heads, tokens_, Direction::backward);
    const DeltaInputs in{delta_tokens(heads, dtype), heads, later_positions(), random(1, scratch)};
    const DeltaTokens gradients = delta_tokens(heads, dtype);
    const Tensor out = random(tokens_, heads.value_width(), dtype);
    const Tensor state = random(heads.state_rows(), heads.value_dim);
    const Tensor d_state = random(heads.state_rows(), heads.value_dim);
    const StateMap map{random(heads.state_rows(), heads.key_dim), d_state};
    const int64_t product = 2 * tokens_ * heads.state_values();
    report(title + ": forward", 3 * product, [&] { kernels_.delta_rule(out, state, in); });
    report(title + ": map", 3 * product, [&] { kernels_.delta_rule_map(map, in); });
    report(title + ": backward", 8 * product,
           [&] { kernels_.delta_rule_backward(gradients, d_state, out, state, in); });
    report(title + ": state backward", 3 * product,
           [&] { kernels_.delta_state_backward(d_state, out, in); });
    buffers_.clear();
  }

  void convolution(DeltaHeads heads, DType dtype) {
    const int64_t columns = 2 * heads.key_width() + heads.value_width();
    const std::string title = fmt::format("delta convolution {} {}", columns, name_of(dtype));
    if (title.find(filter_) == std::string::npos) return;
    const ConvolutionInputs in{random(tokens_, columns, dtype), random(qwen3_5::taps - 1, columns),
                               random(columns, qwen3_5::taps, dtype), later_positions()};
    const Tensor out = random(tokens_, columns, dtype);
    const Tensor d_x = random(tokens_, columns, dtype);
    const Tensor d_history = random(qwen3_5::taps - 1, columns);
    const Tensor d_weight = random(columns, qwen3_5::taps);
    const auto copy = [&] { kernels_.convert(out, in.x); };
    report_bytes(title + ": forward", 2, out, copy, [&] { kernels_.convolve(out, in); });
    report_bytes(title + ": backward", 3, out, copy,
                 [&] { kernels_.convolve_backward(d_x, d_history, d_weight, out, in); });
    buffers_.clear();
  }

 private:
  Tensor later_positions() {
    const Tensor positions = words(tokens_, 1);
    std::iota(positions.data<int32_t>(), positions.data<int32_t>() + tokens_, sample_tokens);
    return positions;
  }

  // Queries, keys and values lie side by side, as the convolution leaves them.
  DeltaTokens delta_tokens(DeltaHeads heads, DType dtype) {
    const Span queries{0, heads.key_width()};
    const Tensor all = random(tokens_, 2 * queries.size() + heads.value_width(), dtype);
    kernels_.scale(all, all, 2 / std::sqrt(heads.key_dim));
    const Tensor rates = random(tokens_, 2 * heads.value_heads);
    const DecayWeights weights{random(1, heads.value_heads), random(1, heads.value_heads)};
    kernels_.fill(weights.log_scale, -6);
    kernels_.delta_rates(rates, random(tokens_, rates.columns()), weights);
    return {all.slice_columns(queries), all.slice_columns(queries.shifted(queries.size())),
            all.slice_columns({2 * queries.size(), all.columns()}), rates};
  }

  Tensor random(int64_t rows, int64_t columns, DType dtype = DType::float32) {
    buffers_.push_back(backend_->allocate(Space::device, rows * columns * size_of(DType::float32)));
    const Tensor values{Space::device, buffers_.back().address, DType::float32, rows, columns};
    for (int64_t i = 0; i < values.size(); ++i) {
      values.data<float>()[i] = static_cast<float>(uniform(derive(buffers_.size(), i)) - 0.5);
    }
    if (dtype == DType::float32) return values;
    buffers_.push_back(backend_->allocate(Space::device, values.size() * size_of(dtype)));
    const Tensor narrow{Space::device, buffers_.back().address, dtype, rows, columns};
    kernels_.convert(narrow, values);
    return narrow;
  }

  Tensor words(int64_t rows, int64_t columns) { return random(rows, columns).as(DType::int32); }

  QuantizedMatrix quantized(int64_t rows, int64_t columns, Quantization format) {
    QuantizedMatrix matrix{{}, format.code, columns, format.block};
    const std::vector<float> scales(divide_up(columns, format.block), 0.125F);
    matrix.words = words(rows, matrix.code_words() + matrix.scale_words(std::ssize(scales)));
    std::vector<uint8_t> codes(columns);
    for (int64_t at = 0; at < columns; ++at) codes[at] = derive(0, at) % 16;
    for (int64_t row = 0; row < rows; ++row) matrix.write_row(row, codes, scales);
    return matrix;
  }

  // The most popular expert gets about three times its share of the rows.
  RowGroups uneven_groups() {
    const Tensor logits = random(tokens_, granite::experts);
    kernels_.add_bias(logits, random(1, granite::experts));
    const Tensor choices = words(tokens_, granite::chosen);
    kernels_.choose_experts(choices, logits);
    const int64_t rows = choices.size();
    const SortedChoices sorted{words(granite::experts + 1, 1), words(rows, 1), words(rows, 1),
                               words(rows, 1), words(tokens_, granite::chosen)};
    kernels_.sort_choices(sorted, choices);
    return {sorted.starts, granite::experts};
  }

  void report(const std::string& title, int64_t count, const std::function<void()>& work) {
    constexpr size_t fewest_runs = 3;
    // Threads take a moment to wake, so short kernels are repeated.
    const auto repeats = static_cast<int64_t>(1 + 0.02 / seconds_of(work));
    const auto operations = static_cast<double>(repeats * count);
    std::vector<double> speeds;
    std::vector<double> shares;
    for (double spent = 0; speeds.size() < fewest_runs || spent < 0.5;) {
      const double seconds = seconds_of([&] {
        for (int64_t run = 0; run < repeats; ++run) work();
      });
      speeds.push_back(operations / seconds);
      shares.push_back(speeds.back() / peak_.flops(operations));
      spent += seconds;
    }
    fmt::print("{:<56}{:7.1f} GFLOP/s{:4.0f}%\n", title, median(speeds) / 1e9,
               100 * median(shares));
  }

  // `work` reads or writes so many tensors of this size, and `copy` two.
  static void report_bytes(const std::string& title, int64_t tensors, Tensor each,
                           const std::function<void()>& copy, const std::function<void()>& work) {
    constexpr int runs = 25;
    const auto bytes = static_cast<double>(each.bytes());
    std::vector<double> speeds;
    std::vector<double> shares;
    for (int run = 0; run < runs; ++run) {
      speeds.push_back(static_cast<double>(tensors) * bytes / seconds_of(work));
      shares.push_back(speeds.back() / (2 * bytes / seconds_of(copy)));
    }
    fmt::print("{:<56}{:7.1f} GB/s   {:4.0f}% of a copy\n", title, median(speeds) / 1e9,
               100 * median(shares));
  }

  int64_t tokens_;
  std::string filter_;
  Peak peak_;
  std::unique_ptr<Backend> backend_;
  Kernels& kernels_;
  Memory workspace_;
  std::vector<Memory> buffers_;
};

void run(int threads, int64_t tokens, const std::string& filter) {
  Bench bench{threads, tokens, filter};
  for (const Types types : {float32, narrow_weights, bfloat16}) {
    bench.linear("layer q, o", hidden, hidden, types);
    bench.linear("layer k, v", hidden, key_width, types);
    bench.linear("layer gate, up", hidden, mlp_width, types);
    bench.linear("layer down", mlp_width, hidden, types);
    bench.linear("head", hidden, vocabulary, types);
  }
  for (const Types types : {float32, bfloat16}) {
    bench.linear("lora A", hidden, lora_rank, types);
    bench.linear("lora B", lora_rank, hidden, types);
    bench.attention(types.activations);
  }
  for (const Types types : {float32, narrow_weights, bfloat16, nf4, mxfp4}) {
    bench.experts("gate, up", granite::hidden, 2 * granite::mlp_width, types);
    bench.experts("down", granite::mlp_width, granite::hidden, types);
  }
  for (const Types types : {float32, bfloat16}) {
    bench.experts("lora A", granite::hidden, lora_rank, types);
    bench.experts("lora B", lora_rank, granite::hidden, types);
  }
  for (const Types types : {float32, bfloat16}) {
    bench.convolution(qwen3_5::smallest, types.activations);
    bench.delta_rule(qwen3_5::smallest, types.activations);
    bench.delta_rule(qwen3_5::largest, types.activations);
  }
}

}  // namespace
}  // namespace longtune::cpu

int main(int argc, char** argv) try {
  longtune::cpu::run(argc > 1 ? std::stoi(argv[1]) : 2, argc > 2 ? std::stoll(argv[2]) : 1024,
                     argc > 3 ? argv[3] : "");
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\nUsage: kernel_bench [threads] [tokens] [part of a name]\n", error.what());
  return 1;
}
#endif
