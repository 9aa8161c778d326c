#include "backend/rehearsal.h"

#include <algorithm>
#include <limits>

#include "backend/attention_calls.h"
#include "backend/delta_steps.h"
#include "core/error.h"

namespace longtune {
namespace {

// 1 + 2 + ... + count, or 0.
int64_t triangle(int64_t count) { return count > 0 ? count * (count + 1) / 2 : 0; }

// The pairs of a query and a key that one sample's mask leaves: a rectangle less two corners.
int64_t visible_pairs(int64_t queries, int64_t keys, const Mask& mask) {
  int64_t pairs = queries * keys;
  if (mask.left) {
    pairs -= triangle(keys - 1 - *mask.left) - triangle(keys - queries - 1 - *mask.left);
  }
  if (mask.right) pairs -= triangle(queries - 1 - *mask.right);
  return pairs;
}

int64_t visible_pairs(const AttentionInputs& block) {
  const auto boundaries = block.mask.boundaries;
  if (boundaries.empty()) return visible_pairs(block.queries.rows(), block.keys.rows(), block.mask);
  int64_t pairs = 0;
  for (size_t sample = 0; sample + 1 < boundaries.size(); ++sample) {
    const int64_t length = boundaries[sample + 1] - boundaries[sample];
    pairs += visible_pairs(length, length, block.mask);
  }
  return pairs;
}

// What attention by matmuls does with a step of queries. Bytes are read or written for each value.
// A score in the forward pass, for instance, is written and read as float32, and its weight is
// written and read as bfloat16: 12 bytes.
struct MatmulCost {
  int64_t stacking_kernels;
  int64_t stacking_bytes;
  // The rest is for every step of keys.
  int64_t matmuls;
  int64_t kernels;
  int64_t score_bytes;
  int64_t query_bytes;  // with the outputs and the gradients of both
  int64_t key_bytes;    // likewise, with the values
};

constexpr MatmulCost forward_cost{.stacking_kernels = 1,
                                  .stacking_bytes = 4,
                                  .matmuls = 2,
                                  .kernels = 2,
                                  .score_bytes = 12,
                                  .query_bytes = 18,
                                  .key_bytes = 4};
constexpr MatmulCost backward_cost{.stacking_kernels = 3,
                                   .stacking_bytes = 22,
                                   .matmuls = 5,
                                   .kernels = 1,
                                   .score_bytes = 26,
                                   .query_bytes = 16,
                                   .key_bytes = 22};

// Counts a GPU's steps of a delta rule.
class DeltaCounter final : public DeltaSteps {
 public:
  DeltaCounter(Rehearsal& rehearsal, const DeltaInputs& in)
      : DeltaSteps(in), rehearsal_(rehearsal) {}

 private:
  // A tally's operations are bfloat16 ones on the tensor cores, so slower ones count several times.
  // TF32 has half of their rate on every card. Plain float32 has from a half to a sixteenth.
  static constexpr int64_t tf32_slowdown = 2;
  static constexpr int64_t float32_slowdown = 8;

  void multiply(Tensor out, Factor a, Factor b, Write write, double /*scale*/) override {
    const int64_t depth = a.transposed ? a.tensor.rows() / matrices() : a.tensor.columns();
    launch({out, write == Write::add ? out : Tensor{}, a.tensor, b.tensor},
           tf32_slowdown * out.size() * depth);
  }

  void find_decays(Tensor rates, Tensor /*positions*/) override {
    launch({scratch().decays, rates});
  }

  void stack(Stacks stacks, Tensor tokens, int64_t /*head_dim*/) override {
    launch({stacks.plain, stacks.from_start, stacks.to_end, tokens});
  }

  void unstack(Tensor tokens, Tensor stacked, int64_t /*head_dim*/) override {
    launch({tokens, stacked});
  }

  void solve() override {
    const DeltaScratch& s = scratch();
    launch(
        {s.solution, s.inverse, s.inverse, s.query_scores, s.query_scores, s.key_scores, s.decays},
        float32_slowdown * s.solution.size() * chunk_tokens / 6);
  }

  void scan(const DeltaScan& scan) override {
    const Tensor transitions = scratch().transitions;
    launch(
        {scan.last, scan.first, scan.offsets, scan.records ? scan.offsets : Tensor{}, transitions},
        float32_slowdown * transitions.size() * scan.columns());
  }

  // It reads five stacks of keys' width and writes two.
  void differentiate_rows(Tensor d_values) override {
    const DeltaScratch& s = scratch();
    launch({d_values, s.d_errors, s.values});
    rehearsal_.count(&Tally::kernel_bytes, 7 * s.keys.bytes());
  }

  // It reads five squares and writes two.
  void differentiate_scores(Tensor d_rates) override {
    const DeltaScratch& s = scratch();
    launch({d_rates, s.states, s.d_states});
    rehearsal_.count(&Tally::kernel_bytes, 7 * s.decays.bytes());
  }

  void launch(std::initializer_list<Tensor> tensors, int64_t multiply_adds = 0) {
    for (const Tensor& tensor : tensors) rehearsal_.count(&Tally::kernel_bytes, tensor.bytes());
    rehearsal_.count(&Tally::gemm_operations, 2 * multiply_adds);
    rehearsal_.count(&Tally::launches, 1);
  }

  Rehearsal& rehearsal_;
};

// Only the shapes of the arguments matter, so inputs stand in for the outputs and the gradients.
void count_delta_steps(Rehearsal& rehearsal, DeltaWork work, const DeltaInputs& in) {
  const auto of_heads = [&](int64_t columns) {
    return Tensor{Space::device, 0, DType::float32, in.heads.state_rows(), columns};
  };
  const Tensor state = of_heads(in.heads.value_dim);
  DeltaCounter steps{rehearsal, in};
  switch (work) {
    case DeltaWork::forward:
      return steps.delta_rule(in.values, state);
    case DeltaWork::map:
      return steps.delta_rule_map({of_heads(in.heads.key_dim), state});
    case DeltaWork::backward:
      return steps.delta_rule_backward(in, state, in.values, state);
    case DeltaWork::state_backward:
      return steps.delta_state_backward(state, in.values);
  }
}

// Roughly, for one token of one value head in the chunked form: so many products with a whole
// state, and so many with the lower halves of a chunk's scores.
int64_t delta_multiply_adds(DeltaWork work, const DeltaHeads& heads) {
  const auto of = [&](int64_t with_states, int64_t with_scores) {
    return with_states * heads.key_dim * heads.value_dim +
           with_scores * DeltaSteps::chunk_tokens * (heads.key_dim + heads.value_dim) / 4;
  };
  if (work == DeltaWork::backward) return of(8, 13);
  return work == DeltaWork::map ? of(4, 3) : of(3, 4);
}

}  // namespace

Tally without(Tally all, const Tally& part) {
  for (const auto field :
       {&Tally::gemm_operations, &Tally::attention_operations, &Tally::kernel_bytes,
        &Tally::copied_bytes, &Tally::disk_bytes, &Tally::launches, &Tally::host_waits}) {
    all.*field -= part.*field;
  }
  for (const auto field : {&Tally::overlapped, &Tally::blocking}) {
    (all.*field).within_host -= (part.*field).within_host;
    (all.*field).between_hosts -= (part.*field).between_hosts;
  }
  return all;
}

Memory Rehearsal::allocate(Space space, int64_t /*bytes*/) {
  return {space, Arena::alignment, std::numeric_limits<int64_t>::max() / 2, {}, {}};
}

Event Rehearsal::copy(Tensor to, Tensor from, Turn turn) {
  const auto bytes_at = [&](Space space) {
    return to.space() == space || from.space() == space ? to.bytes() : 0;
  };
  if (turn.queue == Queue::main) {
    count(&Tally::copied_bytes, bytes_at(Space::device));
    count(&Tally::disk_bytes, bytes_at(Space::disk));
    count(&Tally::launches, 1);
  } else {
    count(
        turn.queue == Queue::fetching ? &UpdateTally::fetched_bytes : &UpdateTally::returned_bytes,
        bytes_at(Space::device));
    count(&UpdateTally::disk_bytes, bytes_at(Space::disk));
  }
  return {.queue = turn.queue};
}

void Rehearsal::wait(Event event) {
  if (event.queue == Queue::main) return;
  stretches_.push_back(
      {.update = std::exchange(update_, {}), .device = without(tally_, before_stretch_)});
  before_stretch_ = tally_;
}

// Links carry both directions at once, so the busier one counts.
Ticket Rehearsal::start(const Exchange& exchange) {
  const auto traffic_of = [&](const std::vector<Exchange::Transfer>& transfers) {
    const Span host = Span{0, rank().local_count}.shifted(rank().index - rank().local_index);
    Traffic traffic;
    for (const auto& [peer, tensor] : transfers) {
      ensure(tensor.contiguous(), "an exchange has contiguous tensors");
      (host.holds({peer, peer + 1}) ? traffic.within_host : traffic.between_hosts) +=
          times_ * static_cast<double>(tensor.bytes());
    }
    return traffic;
  };
  const Traffic out = traffic_of(exchange.sends);
  const Traffic in = traffic_of(exchange.receives);
  Traffic& total = exchange.blocking ? tally_.blocking : tally_.overlapped;
  total.within_host += std::max(out.within_host, in.within_host);
  total.between_hosts += std::max(out.between_hosts, in.between_hosts);
  if (!exchange.empty()) tally_.launches += times_;
  if (!exchange.sum.empty()) add(exchange.sum, exchange.receives.front().tensor);
  return {};
}

// A cost names only the arguments that it depends on.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-parameter"
// NOLINTBEGIN(misc-unused-parameters)
#define LONGTUNE_KERNEL(name, parameters, cost) \
  void Rehearsal::name parameters { cost; }
// NOLINTEND(misc-unused-parameters)
#include "backend/kernel_list.inc"
#pragma GCC diagnostic pop

void Rehearsal::lone_attention(AttentionOutputs out, Tensor staging, AttentionInputs block) {
  if (stages_lone_attention(block)) return Kernels::lone_attention(out, staging, block);
  count_attention(out, block);
}

void Rehearsal::lone_attention_backward(AttentionGradients gradients, Tensor d_values,
                                        AttentionOutputs out, AttentionInputs block) {
  if (stages_lone_attention(block)) {
    return Kernels::lone_attention_backward(gradients, d_values, out, block);
  }
  count_attention_backward({d_values, gradients.keys, gradients.values}, d_values, out, block);
}

void Rehearsal::touch(std::initializer_list<Tensor> tensors) {
  for (const Tensor& tensor : tensors) {
    ensure(tensor.space() == Space::device, "kernels touch only the device's memory");
    count(&Tally::kernel_bytes, tensor.bytes());
  }
  count(&Tally::launches, 1);
}

void Rehearsal::count_gemm(Tensor out, Factor a, Factor b) {
  touch({out, a.tensor, b.tensor});
  count(&Tally::gemm_operations, 2 * out.size() * a.columns());
  if (b.transposed) shapes_.widest_input = std::max(shapes_.widest_input, a.columns());
}

void Rehearsal::count_grouped_gemm(std::initializer_list<Tensor> rows, Tensor matrices,
                                   const RowGroups& groups, int64_t multiply_adds) {
  const auto own_part = [&](int64_t all) { return all * groups.count() / groups.all_groups; };
  const int64_t used = groups.likely_with_rows(rows.begin()->rows());
  touch({matrices.first(matrices.rows() / groups.count() * used)});
  for (const Tensor& some : rows) count(&Tally::kernel_bytes, own_part(some.bytes()));
  count(&Tally::gemm_operations, own_part(2 * multiply_adds));
}

void Rehearsal::count_unpacking(std::initializer_list<Tensor> tensors, int64_t multiply_adds) {
  touch(tensors);
  count(&Tally::gemm_operations, 2 * multiply_adds);
  shapes_.has_quantized_weights = true;
}

void Rehearsal::count_sorting(const SortedChoices& sorted, Tensor choices) {
  touch({sorted.choices, sorted.tokens, sorted.experts, sorted.rows, choices});
  shapes_.chosen_experts = std::max(shapes_.chosen_experts, choices.columns());
}

void Rehearsal::count_expert_gemm(Tensor out, Tensor x, const GroupedFactor& matrices,
                                  const RowGroups& groups) {
  count_grouped_gemm({out, x}, matrices.stored(), groups, out.size() * x.columns());
  shapes_.widest_expert_row = std::max({shapes_.widest_expert_row, out.columns(), x.columns()});
  shapes_.expert_matrix_values =
      std::max(shapes_.expert_matrix_values, out.columns() * x.columns());
  if (matrices.is_quantized()) shapes_.has_quantized_weights = true;
}

void Rehearsal::count_attention(const AttentionOutputs& merged, const AttentionInputs& block) {
  if (runs_by_matmuls(block)) return count_matmul_steps(block, Direction::forward);
  touch({merged.values, merged.values, block.queries, block.keys, block.values});
  count_scores(block, 2);
}

void Rehearsal::count_attention_backward(const AttentionGradients& gradients, Tensor d_values,
                                         const AttentionOutputs& merged,
                                         const AttentionInputs& block) {
  if (runs_by_matmuls(block)) return count_matmul_steps(block, Direction::backward);
  touch({gradients.queries, gradients.keys, gradients.values, d_values, merged.values,
         block.queries, block.keys, block.values});
  count_scores(block, 5);
}

void Rehearsal::count_decoding(Tensor out, const AttentionInputs& cache,
                               std::span<const Span> seen) {
  touch({out, cache.queries});
  note_heads(cache);
  for (const Span keys : seen) {
    count(&Tally::kernel_bytes, 2 * cache.keys.slice(keys).bytes());
    count(&Tally::attention_operations, 4 * keys.size() * out.columns());
  }
}

void Rehearsal::count_delta_rule(DeltaWork work, const DeltaInputs& in) {
  shapes_.delta_heads = in.heads;
  if (traits_.delta_rule_by_matmuls) return count_delta_steps(*this, work, in);
  touch({in.queries, in.keys, in.values, in.values, in.rates});
  if (work == DeltaWork::backward) {
    count(&Tally::kernel_bytes, in.queries.bytes() + in.keys.bytes() + in.values.bytes());
  }
  // The products are float32 in either type, so a bfloat16 unit does not speed them up.
  const bool has_unit = traits_.bfloat16_unit && in.keys.dtype() == DType::bfloat16;
  const int64_t multiply_adds =
      in.keys.rows() * in.heads.value_heads * delta_multiply_adds(work, in.heads);
  tally_.gemm_operations += times_ * 2 * static_cast<double>(multiply_adds) *
                            (has_unit ? traits_.bfloat16_unit->gemm_speedup : 1);
}

void Rehearsal::count_delta_decoding(Tensor out, Tensor states, const DeltaInputs& in,
                                     Tensor slots) {
  shapes_.delta_heads = in.heads;
  count_slots({out, in.queries, in.keys, in.values}, states, slots);
}

// Each slot that is used is read and written.
void Rehearsal::count_slots(std::initializer_list<Tensor> tensors, Tensor all_slots, Tensor used) {
  touch(tensors);
  count(&Tally::kernel_bytes, 2 * used.rows() * all_slots.first(1).bytes());
}

// Counts matmuls that each have one dot product for every score that the mask leaves.
void Rehearsal::count_scores(const AttentionInputs& block, int matmuls) {
  tally_.attention_operations += times_ * 2 * matmuls * static_cast<double>(visible_pairs(block)) *
                                 static_cast<double>(block.queries.columns());
  note_heads(block);
}

// These matmuls are cuBLAS's like any other, and they compute a step's hidden scores too.
void Rehearsal::count_matmul_steps(const AttentionInputs& block, Direction direction) {
  const MatmulCost& cost = direction == Direction::forward ? forward_cost : backward_cost;
  const MatmulSteps steps{head_shape_of(block), block.queries.rows(), block.keys.rows()};
  for (const Span queries : Parts{{0, block.queries.rows()}, steps.queries}) {
    const int64_t keys = MatmulSteps::keys_for(block, queries).size();
    const int64_t key_steps = divide_up(keys, steps.keys);
    const int64_t scores = steps.shape.heads * queries.size() * keys;
    const int64_t query_values = queries.size() * block.queries.columns();
    count(&Tally::gemm_operations, 2 * cost.matmuls * scores * block.head_dim);
    count(&Tally::kernel_bytes,
          (cost.stacking_bytes + cost.query_bytes * key_steps) * query_values +
              cost.score_bytes * scores + cost.key_bytes * keys * block.keys.columns());
    count(&Tally::launches, cost.stacking_kernels + (cost.matmuls + cost.kernels) * key_steps);
  }
  note_heads(block);
}

void Rehearsal::note_heads(const AttentionInputs& block) {
  ensure(block.scale > 0, "attention's scale is positive");
  const HeadShape shape = head_shape_of(block);
  if (std::ranges::count(shapes_.heads, shape) == 0) shapes_.heads.push_back(shape);
}

}  // namespace longtune
