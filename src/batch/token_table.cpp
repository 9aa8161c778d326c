#include "batch/token_table.h"

#include <bit>

namespace longtune {
namespace {

float weight_in_pool(Pooling pooling, Span pooled, int64_t position) {
  const auto count = static_cast<double>(pooled.size());
  const auto number = static_cast<double>(position - pooled.begin + 1);
  if (number < 1) return 0;
  if (pooling == Pooling::last_token) return number == count ? 1 : 0;
  return static_cast<float>(pooling == Pooling::mean ? 1 / count
                                                     : 2 * number / (count * (count + 1)));
}

}  // namespace

int64_t TokenTable::columns_for(const ModelConfig& model) {
  const auto goes_by_length = [](const Rotary& rotary) { return !rotary.long_frequencies.empty(); };
  const bool needs_all =
      model.per_layer_embedding || std::ranges::any_of(model.rotaries, goes_by_length);
  return needs_all ? all_columns : usual_columns;
}

int64_t TokenWriter::write(Tensor table, const PackedSequence& sequence, Span tile) const {
  const auto first_id = static_cast<int32_t>(vocabulary.begin);
  const auto boundaries = sequence.boundaries();
  auto start = std::upper_bound(boundaries.begin(), boundaries.end(), tile.begin) - 1;
  int32_t trained = 0;
  Span pooled;
  for (int32_t at = 0; at < tile.size(); ++at) {
    if (tile.begin + at == *(start + 1)) ++start;
    const int64_t member = sequence.members()[static_cast<size_t>(start - boundaries.begin())];
    const Sample& sample = step[static_cast<size_t>(member)];
    const int64_t position = tile.begin + at - *start;

    write_token(table, at,
                {.id = sample.ids[position],
                 .position = position,
                 .length = sample.length,
                 .sample = member});
    if (pooling) {
      if (at == 0 || position == 0) {
        table.row<int32_t>(trained++)[TokenTable::trained_row] = at;
        pooled = {sample.prompt_length(), sample.length};
      }
      table.row<int32_t>(at)[TokenTable::term] = trained - 1;
      table.row<int32_t>(at)[TokenTable::pool_weight] =
          std::bit_cast<int32_t>(weight_in_pool(*pooling, pooled, position));
      continue;
    }

    const int32_t target = sample.target(position);
    if (target == no_label) continue;
    auto* listed = table.row<int32_t>(trained);
    listed[TokenTable::trained_row] = at;
    const bool is_own = vocabulary.holds({target, target + 1});
    listed[TokenTable::target] =
        is_own ? target - first_id : static_cast<int32_t>(vocabulary.size());
    listed[TokenTable::loss_weight] = std::bit_cast<int32_t>(loss_weight);
    listed[TokenTable::own_loss] = is_own ? trained : TokenTable::skipped;
    ++trained;
  }
  return trained;
}

void TokenWriter::write_token(Tensor table, int32_t at, const Token& token) const {
  const int32_t id = token.id;
  const bool is_own = vocabulary.holds({id, id + 1});
  const auto own_id = static_cast<int32_t>(id - vocabulary.begin);
  auto* entry = table.row<int32_t>(at);
  entry[TokenTable::id] = is_own ? own_id : 0;
  entry[TokenTable::learned_id] = is_own && id != padding_token ? own_id : TokenTable::skipped;
  entry[TokenTable::own_row] = is_own ? at : TokenTable::skipped;
  entry[TokenTable::position] = static_cast<int32_t>(token.position);
  entry[TokenTable::sample] = static_cast<int32_t>(token.sample);
  if (table.columns() == TokenTable::all_columns) {
    entry[TokenTable::length] = static_cast<int32_t>(token.length);
    entry[TokenTable::whole_id] = id;
  }
  if (row_of_token == nullptr || row_of_token->empty()) return;
  const auto trained = is_own ? row_of_token->find(id) : row_of_token->end();
  const bool has_row = trained != row_of_token->end();
  entry[TokenTable::learned_id] =
      has_row ? trained->second : static_cast<int32_t>(row_of_token->size());
  if (has_row) entry[TokenTable::own_row] = TokenTable::skipped;
}

}  // namespace longtune
