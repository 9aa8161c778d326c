// Prints the CPU back end's speed on SmolLM2-135M's shapes, as a share of the processor's own
// float32 multiply-add peak. Each figure is the best of many short runs.
//
//     kernel_bench [threads = 2] [tokens = 512] [part of a name]

#define HWY_TARGET_INCLUDE "../bench/kernels.cpp"  // from src/
#include "backend/cpu/each_target.h"

#include <fmt/format.h>

#include <chrono>
#include <functional>
#include <limits>
#include <string>
#include <vector>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/thread_pool.h"
#include "backend/cpu/vectors-inl.h"
#include "core/random.h"

HWY_BEFORE_NAMESPACE();
namespace longtune::cpu::HWY_NAMESPACE {

// Keeps the multiply-add units full from registers alone, and returns the operations done.
double saturate() {
  constexpr int64_t rounds = 1 << 18;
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

double best_seconds(const std::function<void()>& work) {
  using Clock = std::chrono::steady_clock;
  const auto deadline = Clock::now() + std::chrono::milliseconds{200};
  std::chrono::duration<double> best{std::numeric_limits<double>::infinity()};
  for (int runs = 0; runs < 3 || Clock::now() < deadline; ++runs) {
    const auto start = Clock::now();
    work();
    best = std::min<std::chrono::duration<double>>(best, Clock::now() - start);
  }
  return best.count();
}

double peak_flops(int threads) {
  ThreadPool pool{threads};
  const double operations = threads * HWY_DYNAMIC_DISPATCH(saturate)();
  return operations / best_seconds([&] {
           pool.run(threads, [](int64_t, int) { HWY_DYNAMIC_DISPATCH(saturate)(); });
         });
}

class Bench {
 public:
  Bench(int threads, int64_t tokens, std::string filter)
      : tokens_(tokens),
        filter_(std::move(filter)),
        peak_(peak_flops(threads)),
        backend_(make_cpu_backend(threads)),
        kernels_(backend_->kernels()),
        workspace_(backend_->allocate(Space::device, backend_->traits().workspace_bytes)) {
    backend_->set_workspace({Space::device, workspace_.address, DType::byte, 1, workspace_.bytes});
    fmt::print("{} threads, {} tokens, peak {:.0f} GFLOP/s\n", threads, tokens, peak_ / 1e9);
  }

  // The three products of a linear layer.
  void linear(const std::string& name, int64_t inputs, int64_t outputs, DType weight_type) {
    const std::string title =
        fmt::format("{} {}x{} {}", name, outputs, inputs, name_of(weight_type));
    if (title.find(filter_) == std::string::npos) return;
    const Tensor x = random(tokens_, inputs);
    const Tensor y = random(tokens_, outputs);
    const Tensor d_x = random(tokens_, inputs);
    const Tensor weight = random(outputs, inputs, weight_type);
    const int64_t operations = 2 * tokens_ * weight.size();
    report(title + ": x W'", operations,
           [&] { kernels_.gemm(y, x, transposed(weight), Write::assign, 1); });
    report(title + ": dy W", operations, [&] { kernels_.gemm(d_x, y, weight, Write::assign, 1); });
    if (weight_type == DType::float32) {
      report(title + ": dy' x", operations,
             [&] { kernels_.gemm(weight, transposed(y), x, Write::add, 1); });
    }
    buffers_.clear();
  }

  // Only the scores that the mask lets through count as work.
  void attention(const std::string& title, Mask mask, int64_t scores) {
    if (title.find(filter_) == std::string::npos) return;
    const auto queries = [&] { return random(tokens_, hidden); };
    const auto keys = [&] { return random(tokens_, key_width); };
    const AttentionInputs block{queries(), keys(), keys(), head_dim, mask};
    const AttentionOutputs merged{queries(), random(tokens_, hidden / head_dim)};
    const AttentionGradients gradients{queries(), keys(), keys()};
    const Tensor d_values = queries();
    const int64_t product = 2 * scores * hidden;
    report(title + ": forward", 2 * product, [&] { kernels_.attention(merged, block); });
    report(title + ": backward", 5 * product,
           [&] { kernels_.attention_backward(gradients, d_values, merged, block); });
    buffers_.clear();
  }

 private:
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

  void report(const std::string& title, int64_t operations,
              const std::function<void()>& work) const {
    const double seconds = best_seconds(work);
    const double flops = static_cast<double>(operations) / seconds;
    fmt::print("{:<40}{:9.3f} ms{:7.1f} GFLOP/s{:4.0f}%\n", title, seconds * 1e3, flops / 1e9,
               100 * flops / peak_);
  }

  int64_t tokens_;
  std::string filter_;
  double peak_;
  std::unique_ptr<Backend> backend_;
  Kernels& kernels_;
  Memory workspace_;
  std::vector<Memory> buffers_;
};

void run(int threads, int64_t tokens, const std::string& filter) {
  Bench bench{threads, tokens, filter};
  for (const DType dtype : {DType::float32, DType::bfloat16}) {
    bench.linear("layer qkv", hidden, hidden + 2 * key_width, dtype);
    bench.linear("layer gate_up", hidden, 2 * mlp_width, dtype);
    bench.linear("layer down", mlp_width, hidden, dtype);
    bench.linear("head", hidden, vocabulary, dtype);
  }
  for (const int64_t rank : {8, 16}) {
    bench.linear("lora A", hidden, rank, DType::float32);
    bench.linear("lora B", rank, mlp_width, DType::float32);
  }
  bench.attention("attention full", {}, tokens * tokens);
  bench.attention("attention causal", {.right = 0}, tokens * (tokens + 1) / 2);
}

}  // namespace
}  // namespace longtune::cpu

int main(int argc, char** argv) try {
  longtune::cpu::run(argc > 1 ? std::stoi(argv[1]) : 2, argc > 2 ? std::stoll(argv[2]) : 512,
                     argc > 3 ? argv[3] : "");
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\nUsage: kernel_bench [threads] [tokens] [part of a name]\n", error.what());
  return 1;
}
#endif
