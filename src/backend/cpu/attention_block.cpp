#include "backend/cpu/attention_block.h"

#include <algorithm>

#include "backend/cpu/checks.h"
#include "core/error.h"

namespace longtune::cpu {

AttentionBlock::AttentionBlock(const AttentionInputs& inputs, const AttentionOutputs& merged)
    : inputs_(inputs) {
  ensure(activations(inputs.queries, inputs.keys, inputs.values, merged.values) &&
             wide(merged.log_sum_exp),
         "attention gets activations and a float32 log-sum-exp");
  ensure(head_dim() > 0 && head_dim() <= largest_head_dim, "a head has 1 to 512 columns");
  ensure(inputs.scale > 0, "attention's scale is positive");
  ensure(!inputs.queries.empty() && !inputs.keys.empty() &&
             inputs.keys.columns() % head_dim() == 0 &&
             inputs.queries.columns() % inputs.keys.columns() == 0,
         "each key head serves a whole number of query heads");
  ensure(same_shape(inputs.keys, inputs.values) && same_shape(inputs.queries, merged.values) &&
             has_shape(merged.log_sum_exp, queries().size(), heads()),
         "attention's shapes agree");
  const auto boundaries = inputs.mask.boundaries;
  ensure(boundaries.empty() ||
             (queries() == keys() && Span{boundaries.front(), boundaries.back()} == keys() &&
              std::is_sorted(boundaries.begin(), boundaries.end())),
         "the samples of a block cover its tokens in order");
  for (int64_t query = 0; query < queries().end; ++query) {
    ensure(!keys_seen_by(query).empty(), "every query sees some key");
  }
}

AttentionBlock::AttentionBlock(const AttentionInputs& inputs, const BackwardArguments& arguments)
    : AttentionBlock(inputs, arguments.merged) {
  const auto& [queries, keys, values] = arguments.gradients;
  ensure(wide(queries, keys, values) && activations(arguments.d_values),
         "attention's gradients are summed in float32");
  ensure(same_shape(inputs.queries, queries, arguments.d_values) &&
             same_shape(inputs.keys, keys, values),
         "attention's gradients are shaped as its inputs");
}

}  // namespace longtune::cpu
