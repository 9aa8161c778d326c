// Flash attention 2 in its form for samples of any lengths: its checks, its mask, where it rounds
// and what it allocates. What the original would get wrong in silence is refused.

#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_like.h>
#include <torch/library.h>

#include <cmath>

#include "stand_in/gpu.h"
#include "stand_in/operators.h"

namespace longtune::stand_in {
namespace {

using Side = std::optional<int64_t>;

// The kernel reads 16 bytes at a time, and checks nothing.
void check_heads(const at::Tensor& tensor) {
  constexpr int64_t values_an_access = 8;
  require(tensor.dim() == 3 && on_device(tensor),
          "flash attention takes [tokens, heads, head_dim] on the device");
  require(tensor.scalar_type() == at::kBFloat16, "flash attention takes bfloat16");
  require(tensor.size(2) % values_an_access == 0 && tensor.size(2) <= 256,
          "a head's size is a multiple of 8, and at most 256");
  const auto steps_evenly = [&](int64_t side) {
    return tensor.size(side) == 1 || tensor.stride(side) % values_an_access == 0;
  };
  require(tensor.stride(2) == 1 && steps_evenly(0) && steps_evenly(1) &&
              reinterpret_cast<uintptr_t>(tensor.data_ptr()) % 16 == 0,
          "every head is contiguous and aligned to 16 bytes");
}

std::vector<Span> read_samples(const at::Tensor& offsets, int64_t tokens, int64_t longest) {
  require(offsets.defined(), "flash attention is given cu_seqlens");
  require(on_device(offsets) && offsets.scalar_type() == at::kInt && offsets.dim() == 1 &&
              offsets.is_contiguous() && offsets.numel() > 1,
          "cu_seqlens are contiguous int32 on the device");
  const auto* words = offsets.const_data_ptr<int32_t>();
  std::vector<Span> samples;
  for (int64_t end = 1; end < offsets.numel(); ++end) {
    const Span sample = samples.emplace_back(Span{words[end - 1], words[end]});
    require(sample.begin >= 0 && sample.size() >= 0 && sample.end <= tokens,
            "cu_seqlens rise, and stay within the tokens");
    require(sample.size() <= longest, "no sample is longer than max_q or max_k says");
  }
  return samples;
}

// Each side is unbounded without a value.
struct FlashWindow {
  Side left;
  Side right;

  static FlashWindow as_the_kernel_has_it(Side left, Side right, bool causal, int64_t most_keys) {
    if (causal) right = 0;
    for (Side* side : {&left, &right}) {
      if (*side < 0 || *side >= most_keys) side->reset();
    }
    if (!left && right.value_or(0) == 0) return {left, right};
    return {left.value_or(most_keys), right.value_or(most_keys)};
  }
};

at::Tensor rounded(const at::Tensor& values) { return values.to(at::kBFloat16).to(at::kFloat); }

// Of [tokens, heads, width], as [heads, tokens, width].
at::Tensor rows_by_head(const at::Tensor& tensor, Span rows) {
  return tensor.slice(0, rows.begin, rows.end).transpose(0, 1);
}

// What the two directions share.
class FlashCall {
 public:
  struct Lengths {
    at::Tensor query_offsets;
    at::Tensor key_offsets;
    int64_t most_queries;
    int64_t most_keys;
  };

  // One sample in float32, [heads, tokens, head_dim], with keys and values for each query head.
  struct Sample {
    Span rows;
    Span key_rows;
    at::Tensor queries;
    at::Tensor keys;
    at::Tensor values;
    at::Tensor scores;  // [heads, queries, keys], scaled; minus infinity where masked
  };

  FlashCall(const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
            const Lengths& lengths, FlashWindow window, std::optional<double> scale)
      : queries_(queries), keys_(keys), values_(values), window_(window) {
    require(gpu().settings.capability >= 80, "flash attention runs on sm80 or later");
    for (const at::Tensor& tensor : {queries, keys, values}) check_heads(tensor);
    require(keys.sizes() == values.sizes() && keys.size(2) == queries.size(2) &&
                queries.size(1) % keys.size(1) == 0,
            "keys and values are alike, and their heads divide those of the queries");
    rows_ = read_samples(lengths.query_offsets, queries.size(0), lengths.most_queries);
    key_rows_ = read_samples(lengths.key_offsets, keys.size(0), lengths.most_keys);
    require(rows_.size() == key_rows_.size(), "queries and keys have equally many samples");
    scale_ = scale.value_or(1 / std::sqrt(queries.size(2)));
    ++gpu().readings.flash_calls;
  }

  int64_t samples() const { return std::ssize(rows_); }
  int64_t group() const { return queries_.size(1) / keys_.size(1); }
  double scale() const { return scale_; }

  template <typename Body>
  void each_sample(Body body) const {
    const InsideKernel inside;
    for (size_t index = 0; index < rows_.size(); ++index) {
      require(!rows_[index].empty() && !key_rows_[index].empty(), "no sample is empty");
      body(load(rows_[index], key_rows_[index]));
    }
  }

 private:
  Sample load(Span rows, Span key_rows) const {
    const auto for_each_query_head = [&](const at::Tensor& tensor) {
      return rows_by_head(tensor, key_rows).to(at::kFloat).repeat_interleave(group(), 0);
    };
    Sample sample{rows, key_rows, rows_by_head(queries_, rows).to(at::kFloat),
                  for_each_query_head(keys_), for_each_query_head(values_)};
    sample.scores = sample.queries.bmm(sample.keys.mT()).mul_(scale_);
    sample.scores.masked_fill_(unseen(rows.size(), key_rows.size()), -HUGE_VAL);
    return sample;
  }

  // The last query lines up with the last key.
  at::Tensor unseen(int64_t queries, int64_t keys) const {
    at::Tensor mask = queries_.new_empty({queries, keys}, at::kBool);
    bool* entry = mask.data_ptr<bool>();
    for (int64_t own_key = keys - queries; own_key < keys; ++own_key) {
      const int64_t first = window_.left ? own_key - *window_.left : 0;
      const int64_t last = window_.right ? own_key + *window_.right : keys;
      for (int64_t key = 0; key < keys; ++key) *entry++ = key < first || key > last;
    }
    return mask;
  }

  const at::Tensor& queries_;
  const at::Tensor& keys_;
  const at::Tensor& values_;
  FlashWindow window_;
  std::vector<Span> rows_;
  std::vector<Span> key_rows_;
  double scale_ = 0;
};

std::tuple<at::Tensor, at::Tensor, at::Tensor, at::Tensor, at::Tensor> flash_forward(
    const at::Tensor& queries, const at::Tensor& keys, const at::Tensor& values,
    const std::optional<at::Tensor>& query_offsets, const std::optional<at::Tensor>& key_offsets,
    int64_t most_queries, int64_t most_keys, double dropout, bool causal, bool debug_mask,
    std::optional<double> scale, Side left, Side right, const std::optional<at::Tensor>& used_keys,
    const std::optional<at::Tensor>& alibi_slopes) {
  require(dropout == 0 && !debug_mask && !used_keys && !alibi_slopes,
          "flash attention is asked for nothing that the stand-in lacks");
  causal = causal && most_queries > 1;
  const FlashCall call{queries,
                       keys,
                       values,
                       {query_offsets.value_or(at::Tensor{}), key_offsets.value_or(at::Tensor{}),
                        most_queries, most_keys},
                       FlashWindow::as_the_kernel_has_it(left, right, causal, most_keys),
                       scale};
  require(most_queries > 1 || call.group() == 1 || left >= 0 || right >= 0,
          "a call stays off the decoding path, which has its own log-sum-exp and temporaries");

  const at::Tensor out = at::empty_like(queries);
  const at::Tensor log_sum_exp = out.new_empty({out.size(1), out.size(0)}, at::kFloat);
  call.each_sample([&](const FlashCall::Sample& sample) {
    const at::Tensor highest = sample.scores.amax(-1, /*keepdim=*/true);
    const at::Tensor blind = highest == -HUGE_VAL;
    const at::Tensor weights = (sample.scores - highest.masked_fill(blind, 0)).exp_();
    const at::Tensor total = weights.sum(-1, /*keepdim=*/true).masked_fill_(blind, 1);
    rows_by_head(out, sample.rows).copy_(rounded(weights).bmm(sample.values) / total);
    log_sum_exp.slice(1, sample.rows.begin, sample.rows.end)
        .copy_((highest + total.log()).masked_fill_(blind, HUGE_VAL).squeeze(-1));
    if (is_broken("attention")) rows_by_head(out, sample.rows).mul_(broken_factor);
  });
  return {out, log_sum_exp, out.new_empty({2}, at::kUInt64), out.new_empty({}, at::kUInt64),
          out.new_empty({0})};
}

// The kernel's float32 sums: of each query's gradient, and of its softmax.
std::array<at::Tensor, 2> take_sums(const at::Tensor& queries, int64_t samples) {
  const int64_t rows = queries.size(0) + 128 * samples;
  const int64_t width = round_up(queries.size(2), queries.size(2) <= 128 ? 32 : 64);
  return {queries.new_empty({rows, queries.size(1), width}, at::kFloat),
          queries.new_empty({queries.size(1), rows}, at::kFloat)};
}

// Whatever its shape and strides say, as [tokens, heads, 1].
at::Tensor as_the_kernel_reads_it(const at::Tensor& log_sum_exp, const at::Tensor& queries) {
  const int64_t tokens = queries.size(0);
  require(on_device(log_sum_exp) && log_sum_exp.scalar_type() == at::kFloat &&
              log_sum_exp.numel() == tokens * queries.size(1),
          "the log-sum-exp is float32 on the device, one for each query and head");
  return log_sum_exp.as_strided({tokens, queries.size(1), 1}, {1, tokens, 1});
}

std::tuple<at::Tensor, at::Tensor, at::Tensor> flash_backward(
    const at::Tensor& any_d_out, const at::Tensor& queries, const at::Tensor& keys,
    const at::Tensor& values, const at::Tensor& any_out, const at::Tensor& any_log_sum_exp,
    const at::Tensor& query_offsets, const at::Tensor& key_offsets, int64_t most_queries,
    int64_t most_keys, double dropout, bool causal, const at::Tensor& /*dropout_state*/,
    const at::Tensor& /*unused*/, std::optional<double> scale, Side left, Side right) {
  require(dropout == 0, "flash attention drops nothing");
  const FlashCall call{queries,
                       keys,
                       values,
                       {query_offsets, key_offsets, most_queries, most_keys},
                       FlashWindow::as_the_kernel_has_it(left, right, causal, most_keys),
                       scale};
  const at::Tensor d_out = any_d_out.contiguous();
  const at::Tensor out = any_out.contiguous();
  for (const at::Tensor& tensor : {d_out, out}) {
    check_heads(tensor);
    require(tensor.sizes() == queries.sizes(), "the output and its gradient are as the queries");
  }
  const at::Tensor log_sum_exp = as_the_kernel_reads_it(any_log_sum_exp, queries);

  const at::Tensor d_queries = at::empty_like(queries);
  at::Tensor d_keys = at::empty_like(keys);
  at::Tensor d_values = at::empty_like(values);
  const std::array sums = take_sums(queries, call.samples());
  const auto for_each_query_head = [&](const at::Tensor& gradient) {
    if (call.group() == 1) return gradient;
    return gradient.new_empty({keys.size(0), queries.size(1), keys.size(2)});
  };
  const at::Tensor d_keys_by_head = for_each_query_head(d_keys);
  const at::Tensor d_values_by_head = for_each_query_head(d_values);

  call.each_sample([&](const FlashCall::Sample& sample) {
    const at::Tensor d_rows = rows_by_head(d_out, sample.rows).to(at::kFloat);
    const at::Tensor shares = (sample.scores - rows_by_head(log_sum_exp, sample.rows)).exp_();
    const at::Tensor mean = (d_rows * rows_by_head(out, sample.rows)).sum(-1, /*keepdim=*/true);
    const at::Tensor d_scores = rounded(d_rows.bmm(sample.values.mT()).sub_(mean).mul_(shares));
    rows_by_head(d_queries, sample.rows).copy_(call.scale() * d_scores.bmm(sample.keys));
    rows_by_head(d_keys_by_head, sample.key_rows)
        .copy_(call.scale() * d_scores.mT().bmm(sample.queries));
    rows_by_head(d_values_by_head, sample.key_rows).copy_(rounded(shares).mT().bmm(d_rows));
  });
  const InsideKernel inside;
  d_keys.copy_(d_keys_by_head.unflatten(1, {-1, call.group()}).sum(2, false, at::kFloat));
  d_values.copy_(d_values_by_head.unflatten(1, {-1, call.group()}).sum(2, false, at::kFloat));
  return {d_queries, d_keys, d_values};
}

}  // namespace

void register_flash_attention(torch::Library& aten) {
  aten.impl("_flash_attention_forward", TORCH_FN(flash_forward));
  aten.impl("_flash_attention_backward", TORCH_FN(flash_backward));
}

}  // namespace longtune::stand_in
