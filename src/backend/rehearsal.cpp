#include "backend/rehearsal.h"

#include <limits>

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

}  // namespace

Tally without(Tally all, const Tally& part) {
  for (const auto field : {&Tally::gemm_operations, &Tally::attention_operations,
                           &Tally::kernel_bytes, &Tally::copied_bytes, &Tally::disk_bytes,
                           &Tally::host_kernel_bytes, &Tally::launches, &Tally::host_waits}) {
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

Event Rehearsal::copy(Tensor to, Tensor from) {
  const auto touches = [&](Space space) { return to.space() == space || from.space() == space; };
  if (touches(Space::device)) count(&Tally::copied_bytes, to.bytes());
  if (touches(Space::disk)) count(&Tally::disk_bytes, to.bytes());
  tally_.launches += times_;
  return {};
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
  return {};
}

void Rehearsal::launch(std::initializer_list<Tensor> touched) {
  for (const Tensor& tensor : touched) {
    ensure(tensor.space() == Space::device, "kernels touch only the device's memory");
    tally_.kernel_bytes += times_ * static_cast<double>(tensor.bytes());
  }
  tally_.launches += times_;
}

void Rehearsal::count_attention(const AttentionInputs& block, int products) {
  tally_.attention_operations += times_ * 2 * products * static_cast<double>(visible_pairs(block)) *
                                 static_cast<double>(block.queries.columns());
}

void Rehearsal::fill(Tensor out, double /*value*/) { launch({out}); }

void Rehearsal::convert(Tensor out, Tensor in) { launch({out, in}); }

void Rehearsal::add(Tensor out, Tensor in) { launch({out, out, in}); }

void Rehearsal::gemm(Tensor out, Factor a, Factor b, Write /*write*/, double /*scale*/) {
  launch({out, a.tensor, b.tensor});
  tally_.gemm_operations += times_ * 2 * static_cast<double>(out.size() * a.columns());
}

void Rehearsal::add_bias(Tensor out, Tensor bias) { launch({out, out, bias}); }

void Rehearsal::scale_rows(Tensor out, Tensor factors) { launch({out, out, factors}); }

void Rehearsal::add_column_sums(Tensor sums, Tensor in) { launch({sums, in}); }

void Rehearsal::add_squares(Tensor total, Tensor in) { launch({total, in}); }

void Rehearsal::gather_rows(Tensor out, Tensor /*table*/, Tensor indices) {
  launch({out, out, indices});
}

void Rehearsal::scatter_add_rows(Tensor /*table*/, Tensor in, Tensor indices, int32_t /*skipped*/) {
  launch({in, in, in, indices});
}

void Rehearsal::scatter_rows(Tensor /*table*/, Tensor in, Tensor indices) {
  launch({in, in, indices});
}

void Rehearsal::rms_norm(Tensor out, Tensor x, Tensor weight, double /*epsilon*/) {
  launch({out, x, weight});
}

void Rehearsal::rms_norm_backward(Tensor d_x, Tensor d_weight, Tensor d_out, Tensor x,
                                  Tensor weight, double /*epsilon*/, Write /*write*/) {
  launch({d_x, d_weight, d_out, x, weight});
}

void Rehearsal::rotary_table(Tensor table, Tensor positions, Tensor frequencies, double /*scale*/) {
  launch({table, positions, frequencies});
}

void Rehearsal::rotate(Tensor out, Tensor x, Tensor table, Direction /*direction*/) {
  launch({out, x, table});
}

void Rehearsal::swiglu(Tensor out, Tensor gate_up) { launch({out, gate_up}); }

void Rehearsal::swiglu_backward(Tensor d_gate_up, Tensor d_out, Tensor gate_up) {
  launch({d_gate_up, d_out, gate_up});
}

void Rehearsal::dropout(Tensor out, Tensor in, Tensor samples, Tensor positions,
                        Dropout /*dropout*/, Write /*write*/) {
  launch({out, in, samples, positions});
}

void Rehearsal::cross_entropy(Tensor losses, Tensor d_logits, Tensor logits, Tensor targets,
                              Tensor weights) {
  launch({losses, d_logits, logits, targets, weights});
}

void Rehearsal::attention(AttentionOutputs merged, AttentionInputs block) {
  launch({merged.values, merged.values, block.queries, block.keys, block.values});
  count_attention(block, 2);
}

void Rehearsal::attention_backward(AttentionGradients gradients, Tensor d_values,
                                   AttentionOutputs merged, AttentionInputs block) {
  launch({gradients.queries, gradients.keys, gradients.values, d_values, merged.values,
          block.queries, block.keys, block.values});
  count_attention(block, 5);
}

void Rehearsal::decode_attention(Tensor out, AttentionInputs cache, std::span<const Span> seen) {
  launch({out, cache.queries});
  for (const Span keys : seen) {
    count(&Tally::kernel_bytes, 2 * cache.keys.slice(keys).bytes());
    count(&Tally::attention_operations, 4 * keys.size() * out.columns());
  }
}

void Rehearsal::optimize(Tensor weights, Moments moments, Tensor gradients,
                         OptimizerStep /*update*/) {
  launch({weights, weights, moments.mean, moments.mean, moments.square, moments.square, gradients});
}

}  // namespace longtune
