#pragma once

#include <utility>
#include <vector>

#include "backend/backend.h"
#include "backend/network.h"

namespace longtune {

// Bytes that went one way between this rank and others.
struct Traffic {
  double within_host = 0;
  double between_hosts = 0;

  bool operator==(const Traffic&) const = default;
};

// The work that a rehearsal has seen. Counts pass 2^63 on long samples, so they are doubles.
struct Tally {
  double gemm_operations = 0;
  double attention_operations = 0;
  double kernel_bytes = 0;  // read and written by kernels
  double copied_bytes = 0;  // between the device and the host
  double disk_bytes = 0;
  double launches = 0;  // kernels, copies and exchanges
  double host_waits = 0;
  Traffic overlapped;
  Traffic blocking;

  bool operator==(const Tally&) const = default;
};

Tally without(Tally all, const Tally& part);

// The work in the queues of the optimizer on the host, which a Tally leaves out.
struct UpdateTally {
  double fetched_bytes = 0;   // from the device
  double kernel_bytes = 0;    // read and written in host memory
  double returned_bytes = 0;  // to the device
  double disk_bytes = 0;
};

// The work from one wait for those queues to the next. Its two parts run side by side.
struct Stretch {
  UpdateTally update;
  Tally device;
};

// Whether a rehearsal runs equal iterations of a loop once, or all of them as a real run does.
enum class Loops { folded, unrolled };

// The back end for a dry run, on which planning runs the real step. It holds no data and only
// counts. Its memory is unlimited, so an arena's peak on it is what a real run must allocate.
class Rehearsal final : public Backend, public Network, private Kernels {
 public:
  explicit Rehearsal(Traits traits, Rank rank = {}, Loops loops = Loops::folded)
      : Network(rank), traits_(std::move(traits)), loops_(loops) {}

  const Tally& tally() const { return tally_; }
  const std::vector<Stretch>& stretches() const { return stretches_; }
  const KernelShapes& shapes() const { return shapes_; }
  Loops loops() const { return loops_; }

  void count(double Tally::*field, int64_t amount) {
    tally_.*field += times_ * static_cast<double>(amount);
  }
  void count_host_kernel(int64_t bytes) { count(&UpdateTally::kernel_bytes, bytes); }

  // Runs `body` once and counts it `times` times.
  template <typename Body>
  void multiplied(double times, Body body) {
    const double outer = times_;
    times_ *= times;
    body();
    times_ = outer;
  }
  // Runs `body` and counts it once, even within `multiplied`.
  template <typename Body>
  void once(Body body) {
    const double outer = std::exchange(times_, 1);
    body();
    times_ = outer;
  }

  Traits traits() const override { return traits_; }
  Memory allocate(Space space, int64_t bytes) override;
  Kernels& kernels() override { return *this; }
  Event copy(Tensor to, Tensor from, Turn turn) override;
  Event run_on_host(std::function<void()> /*task*/, Turn turn) override {
    return {.queue = turn.queue};
  }
  void wait(Event event) override;
  void finish() override { count(&Tally::host_waits, 1); }
  Rehearsal* rehearsal() override { return this; }

  Ticket start(const Exchange& exchange) override;
  void wait(Ticket /*ticket*/) override {}

 private:
#include "backend/kernel_list.inc"

  void lone_attention(AttentionOutputs out, Tensor staging, AttentionInputs block) override;
  void lone_attention_backward(AttentionGradients gradients, Tensor d_values, AttentionOutputs out,
                               AttentionInputs block) override;
  bool runs_by_matmuls(const AttentionInputs& block) const {
    const AttentionImplementation* chosen = traits_.attention_for(head_shape_of(block));
    return chosen != nullptr && chosen->by_matmuls;
  }
  bool stages_lone_attention(const AttentionInputs& block) const {
    return !traits_.fuses_lone_attention || traits_.plain_row_kernels || runs_by_matmuls(block);
  }

  void count(double UpdateTally::*field, int64_t amount) {
    update_.*field += times_ * static_cast<double>(amount);
  }

  // The costs that the list of kernels names.
  void touch(std::initializer_list<Tensor> tensors);
  void count_gemm(Tensor out, Factor a, Factor b);
  void count_grouped_gemm(std::initializer_list<Tensor> rows, Tensor matrices,
                          const RowGroups& groups, int64_t multiply_adds);
  void count_sorting(const SortedChoices& sorted, Tensor choices);
  void count_expert_gemm(Tensor out, Tensor x, const GroupedFactor& matrices,
                         const RowGroups& groups);
  void count_unpacking(std::initializer_list<Tensor> tensors, int64_t multiply_adds);
  void count_attention(const AttentionOutputs& merged, const AttentionInputs& block);
  void count_attention_backward(const AttentionGradients& gradients, Tensor d_values,
                                const AttentionOutputs& merged, const AttentionInputs& block);
  void count_decoding(Tensor out, const AttentionInputs& cache, std::span<const Span> seen);

  void count_delta_rule(DeltaWork work, const DeltaInputs& in);
  void count_delta_decoding(Tensor out, Tensor states, const DeltaInputs& in, Tensor slots);
  void count_slots(std::initializer_list<Tensor> tensors, Tensor all_slots, Tensor used);
  void count_scores(const AttentionInputs& block, int matmuls);
  void count_matmul_steps(const AttentionInputs& block, Direction direction);
  void note_heads(const AttentionInputs& block);

  Traits traits_;
  Loops loops_;
  Tally tally_;
  std::vector<Stretch> stretches_;
  UpdateTally update_;  // of the current stretch
  Tally before_stretch_;
  KernelShapes shapes_;
  double times_ = 1;
};

}  // namespace longtune
