// The kernels of a gated delta rule. Its chunked form is batches of cuBLAS matmuls with fused
// kernels between them, in the order that DeltaSteps gives.

#include <ATen/core/Tensor.h>
#include <ATen/ops/baddbmm.h>

#include "backend/cuda/launches.h"
#include "backend/delta_steps.h"
#include "backend/torch/float32_products.h"

namespace longtune::cuda {
namespace {

static_assert(DeltaSteps::chunk_tokens == fused::chunk_tokens);
static_assert(DeltaHeads::largest_dim == fused::largest_key_dim);
static_assert(ConvolutionInputs::most_taps <= fused::pack_size);

template <typename Kernel>
int64_t blocks_down_columns(int64_t rows, int64_t columns) {
  return divide_up(divide_up(rows, Kernel::rows_a_thread) * columns, fused::block_threads);
}

fused::Convolution convolution_of(const ConvolutionInputs& in) {
  return {writable(in.x), wide(in.history), readable(in.weight), integers(in.positions)};
}

int64_t blocks_for_scan(const fused::DeltaRuleScan& scan) {
  ensure(scan.key_dim <= fused::largest_key_dim, "a strip of a state fits shared memory");
  return scan.heads * divide_up(scan.columns, fused::DeltaRuleScan::strip_columns);
}

}  // namespace

class CudaKernels::DeltaRule final : public DeltaSteps {
 public:
  // TF32 keeps three more bits than bfloat16 has.
  DeltaRule(CudaKernels& kernels, const DeltaInputs& in)
      : DeltaSteps(in),
        kernels_(kernels),
        products_(in.keys.dtype() == DType::bfloat16 ? at::Float32Precision::TF32
                                                     : at::Float32Precision::IEEE) {}

 private:
  void multiply(Tensor out, Factor a, Factor b, Write write, double scale) override {
    at::Tensor sums = batch_of(out);
    at::baddbmm_out(sums, sums, batch_of(a), batch_of(b), write == Write::add ? 1 : 0, scale);
  }

  void find_decays(Tensor rates, Tensor positions) override {
    kernels_.start(blocks_for(scratch().strengths),
                   fused::DeltaRuleDecays{columns(), wide(scratch().decays), wide(rates),
                                          integers(positions)});
  }

  void stack(Stacks stacks, Tensor tokens, int64_t head_dim) override {
    kernels_.start(
        blocks_for(stacks.plain),
        fused::DeltaRuleStack{columns(), wide(stacks.plain), wide(stacks.from_start),
                              wide(stacks.to_end), readable(tokens), static_cast<int>(head_dim)});
  }

  void unstack(Tensor tokens, Tensor stacked, int64_t head_dim) override {
    const fused::Runs runs = runs_of(tokens, head_dim);
    kernels_.start(blocks_for(runs),
                   fused::DeltaRuleUnstack{runs, writable(tokens), wide(stacked), value_heads()});
  }

  void solve() override {
    const DeltaScratch& s = scratch();
    kernels_.start(matrices(),
                   fused::DeltaRuleSolve{wide(s.solution), wide(s.inverse), wide(s.query_scores),
                                         wide(s.key_scores), wide(s.decays), wide(s.strengths)});
  }

  void scan(const DeltaScan& scan) override {
    const fused::DeltaRuleScan call{.last = wide(scan.last),
                                    .first = wide(scan.first),
                                    .offsets = wide(scan.offsets),
                                    .transitions = wide(scratch().transitions),
                                    .from_start = wide(scratch().from_start),
                                    .heads = value_heads(),
                                    .chunks = static_cast<int>(matrices()) / value_heads(),
                                    .key_dim = static_cast<int>(heads().key_dim),
                                    .columns = static_cast<int>(scan.columns()),
                                    .diagonal = static_cast<float>(scan.diagonal),
                                    .records = scan.records,
                                    .is_backward = scan.direction == Direction::backward};
    kernels_.start(blocks_for_scan(call), call);
  }

  void differentiate_rows(Tensor d_values) override {
    const DeltaScratch& s = scratch();
    const fused::Runs rows = runs_of(s.keys, s.keys.columns());
    kernels_.start(blocks_for(rows),
                   fused::DeltaRuleBackwardRows{.rows = rows,
                                                .columns = columns(),
                                                .gradients = column_gradients(),
                                                .d_values = writable(d_values),
                                                .d_queries = wide(s.queries_from_start),
                                                .d_keys = wide(s.keys_from_start),
                                                .d_keys_to_end = wide(s.keys_to_end),
                                                .d_errors = wide(s.d_errors),
                                                .queries = wide(s.queries),
                                                .keys = wide(s.keys),
                                                .errors = wide(s.values)});
  }

  void differentiate_scores(Tensor d_rates) override {
    const DeltaScratch& s = scratch();
    const auto in_rows = [&](Tensor all) {
      return wide(all.reshaped(matrices(), all.size() / matrices()));
    };
    kernels_.start(matrices(),
                   fused::DeltaRuleBackwardScores{.columns = columns(),
                                                  .gradients = column_gradients(),
                                                  .d_rates = wide(d_rates),
                                                  .d_query_scores = wide(s.d_query_scores),
                                                  .d_key_scores = wide(s.d_key_scores),
                                                  .d_states = in_rows(s.d_states),
                                                  .query_scores = wide(s.query_scores),
                                                  .key_scores = wide(s.key_scores),
                                                  .decays = wide(s.decays),
                                                  .states = in_rows(s.states)});
  }

  at::Tensor batch_of(Factor factor) const {
    const int64_t rows = factor.tensor.rows() / matrices();
    const int64_t width = factor.tensor.columns();
    const at::Tensor batch = kernels_.view(factor.tensor)
                                 .as_strided({matrices(), rows, width}, {rows * width, width, 1});
    return factor.transposed ? batch.mT() : batch;
  }

  int value_heads() const { return static_cast<int>(heads().value_heads); }

  fused::ChunkColumns columns() const {
    const DeltaScratch& s = scratch();
    return {wide(s.strengths), wide(s.from_start), wide(s.to_end), value_heads()};
  }

  fused::ChunkGradients column_gradients() const {
    const DeltaScratch& s = scratch();
    return {wide(s.d_strengths), wide(s.d_log_from_start), wide(s.d_log_to_end)};
  }

  CudaKernels& kernels_;
  Float32Products products_;
};

void CudaKernels::convert_runs(Tensor out, Span to, Tensor in, Span from, int64_t runs) {
  if (is_plain("convert_runs")) return TorchKernels::convert_runs(out, to, in, from, runs);
  const fused::Runs teams = runs_of(out.slice_columns({0, runs * to.size()}), to.size());
  start(blocks_for(teams), fused::ConvertRuns{teams,
                                              {writable(out), to.begin, out.columns() / runs},
                                              {readable(in), from.begin, in.columns() / runs}});
}

void CudaKernels::convolve(Tensor out, ConvolutionInputs in) {
  if (is_plain("convolve")) return TorchKernels::convolve(out, in);
  start(blocks_down_columns<fused::Convolve>(out.rows(), out.columns()),
        fused::Convolve{writable(out), convolution_of(in)});
}

void CudaKernels::convolve_backward(Tensor d_x, Tensor d_history, Tensor d_weight, Tensor d_out,
                                    ConvolutionInputs in) {
  if (is_plain("convolve_backward")) {
    return TorchKernels::convolve_backward(d_x, d_history, d_weight, d_out, in);
  }
  start(blocks_down_columns<fused::ConvolveBackward>(d_x.rows(), d_x.columns()),
        fused::ConvolveBackward{writable(d_x), wide(d_history), wide(d_weight), writable(d_out),
                                convolution_of(in)});
}

void CudaKernels::decode_convolution(Tensor out, ConvolutionInputs in, Tensor slots) {
  if (is_plain("decode_convolution")) return TorchKernels::decode_convolution(out, in, slots);
  start(blocks_down_columns<fused::DecodeConvolution>(out.rows(), out.columns()),
        fused::DecodeConvolution{writable(out), integers(slots), convolution_of(in)});
}

void CudaKernels::delta_rates(Tensor rates, Tensor x, DecayWeights weights) {
  if (is_plain("delta_rates")) return TorchKernels::delta_rates(rates, x, weights);
  start(blocks_down_columns<fused::DeltaRates>(x.rows(), weights.bias.columns()),
        fused::DeltaRates{wide(rates), readable(x), readable(weights.log_scale),
                          readable(weights.bias)});
}

void CudaKernels::delta_rates_backward(Tensor d_x, DecayWeights d_weights, Tensor d_rates, Tensor x,
                                       DecayWeights weights) {
  if (is_plain("delta_rates_backward")) {
    return TorchKernels::delta_rates_backward(d_x, d_weights, d_rates, x, weights);
  }
  start(blocks_down_columns<fused::DeltaRatesBackward>(x.rows(), weights.bias.columns()),
        fused::DeltaRatesBackward{writable(d_x), wide(d_weights.log_scale), wide(d_weights.bias),
                                  wide(d_rates), readable(x), readable(weights.log_scale),
                                  readable(weights.bias)});
}

void CudaKernels::delta_rule(Tensor out, Tensor state, DeltaInputs in) {
  if (is_plain("delta_rule")) return TorchKernels::delta_rule(out, state, in);
  DeltaRule{*this, in}.delta_rule(out, state);
}

void CudaKernels::delta_rule_map(StateMap map, DeltaInputs in) {
  if (is_plain("delta_rule_map")) return TorchKernels::delta_rule_map(map, in);
  DeltaRule{*this, in}.delta_rule_map(map);
}

void CudaKernels::delta_rule_backward(DeltaTokens gradients, Tensor d_state, Tensor d_out,
                                      Tensor state, DeltaInputs in) {
  if (is_plain("delta_rule_backward")) {
    return TorchKernels::delta_rule_backward(gradients, d_state, d_out, state, in);
  }
  DeltaRule{*this, in}.delta_rule_backward(gradients, d_state, d_out, state);
}

void CudaKernels::delta_state_backward(Tensor d_state, Tensor d_out, DeltaInputs in) {
  if (is_plain("delta_state_backward")) {
    return TorchKernels::delta_state_backward(d_state, d_out, in);
  }
  DeltaRule{*this, in}.delta_state_backward(d_state, d_out);
}

void CudaKernels::decode_delta_rule(Tensor out, Tensor states, DeltaInputs in, Tensor slots) {
  if (is_plain("decode_delta_rule")) return TorchKernels::decode_delta_rule(out, states, in, slots);
  const DeltaHeads& heads = in.heads;
  start(out.rows() * heads.value_heads * divide_up(heads.value_dim, fused::warp_threads),
        fused::DecodeDeltaRule{writable(out), wide(states), readable(in.queries), readable(in.keys),
                               readable(in.values), wide(in.rates), integers(in.positions),
                               integers(slots), static_cast<int>(heads.key_dim),
                               static_cast<int>(heads.value_dim)});
}

// It is a scan through one chunk, whose offset is `out`.
void CudaKernels::add_head_products(Tensor out, Factor a, Tensor b, int64_t heads) {
  if (is_plain("add_head_products")) return TorchKernels::add_head_products(out, a, b, heads);
  const fused::DeltaRuleScan call{.last = wide(out),
                                  .first = wide(b),
                                  .offsets = wide(out),
                                  .transitions = wide(a.tensor),
                                  .heads = static_cast<int>(heads),
                                  .chunks = 1,
                                  .key_dim = static_cast<int>(a.tensor.columns()),
                                  .columns = static_cast<int>(out.columns()),
                                  .is_backward = a.transposed};
  start(blocks_for_scan(call), call);
}

}  // namespace longtune::cuda
