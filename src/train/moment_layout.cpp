#include "train/moment_layout.h"

#include "core/error.h"

namespace longtune {
namespace {

int64_t blocks_in(int64_t values) { return divide_up(values, moment_block_values); }

// Whether the ranks take turns within each row, so that any of its blocks may be cut.
bool is_interleaved(const Weight& weight) {
  return weight.most_columns < weight.shape.back() && rows_in(weight.shape) > 1;
}

// The most blocks that so many of any rank's values of a weight reach from the first to the last.
int64_t most_blocks_of(const Weight& weight, int64_t values, int64_t tensor_ranks) {
  constexpr int64_t ends = 2;
  if (!is_interleaved(weight)) return values / moment_block_values + ends;
  const Span row{0, weight.shape.back()};
  const Span fewest = row.share(tensor_ranks - 1, tensor_ranks, weight.split.granule);
  const int64_t rows = divide_up(values, std::max<int64_t>(fewest.size(), 1)) + 1;
  return rows * row.size() / moment_block_values + ends;
}

// A shard holds at most all of each weight, and at most as many blocks as if it had only the weight
// whose values lie farthest apart.
MomentRows rows_for(const Architecture& model, const ModelStage& stage, const Sharding& sharding,
                    int64_t shard_length) {
  const int64_t tensor_ranks = model.partition.tensor.count;
  MomentRows rows;
  int64_t densest = 0;
  int64_t spare = 0;  // for the ends of the weights in a shard
  for (const Weight& weight : stage.weights()) {
    if (!weight.trained) continue;
    const int64_t values = weight.most_rows * weight.most_columns;
    if (!has_coded_moments(model, stage, weight)) {
      rows.wide += values;
      continue;
    }
    const int64_t blocks =
        std::min(blocks_in(weight.whole_size()), most_blocks_of(weight, values, tensor_ranks));
    rows.codes += values;
    rows.scales += blocks;
    rows.peaks += is_interleaved(weight) ? blocks : 2;
    densest = std::max(densest, most_blocks_of(weight, shard_length, tensor_ranks));
    spare += most_blocks_of(weight, 1, tensor_ranks) + 1;
  }
  const int64_t scales = std::min(rows.scales, densest + spare);
  const bool is_uncut = tensor_ranks == 1 && sharding.group().alone() &&
                        std::ranges::none_of(stage.weights(), &Weight::is_later_section);
  return {.wide = std::min(round_up(rows.wide, aligned_values), shard_length),
          .codes = std::min(round_up(rows.codes, aligned_values), shard_length),
          .scales = scales,
          .peaks = is_uncut ? 0 : std::min(rows.peaks, scales)};
}

// Of values of the stage that belong to the weight.
BlockEdges edges_of(const Weight& weight, Span values) {
  const int64_t earlier_rows = weight.own_rows.begin * weight.columns();
  const BlockEdges edges{.width = weight.shape.back(),
                         .first_column = weight.own_columns.begin,
                         .columns = weight.columns(),
                         .skipped = earlier_rows + values.begin - weight.room.begin,
                         .count = values.size()};
  return edges.with_blocks();
}

// Those of the blocks that no other rank or section has a part of.
Span uncut_blocks(const Weight& weight, const BlockEdges& edges) {
  if (is_interleaved(weight)) return {};
  const auto cuts = [&](int64_t index) {
    return index % moment_block_values != 0 && index < weight.whole_size() ? 1 : 0;
  };
  const int64_t begin = cuts(edges.index_of(0));
  return {begin, std::max(begin, edges.blocks - cuts(edges.index_of(edges.count - 1) + 1))};
}

int64_t take_rows(int64_t& used, int64_t count) { return std::exchange(used, used + count); }

}  // namespace

bool has_coded_moments(const Architecture& model, const ModelStage& stage, const Weight& weight) {
  constexpr int64_t fewest_values = 4096;
  const bool embeds = &stage == &model.vocabulary_stages()[Architecture::embedding_stage];
  return weight.trained && weight.whole_size() >= fewest_values && !embeds &&
         !weight.is_lookup_table;
}

int64_t stored_moment_bytes(const Architecture& model, OptimizerKind optimizer) {
  constexpr int64_t float_bytes = size_of(DType::float32);
  int64_t bytes = 0;
  model.each_weight([&](const ModelStage& stage, const Weight& weight) {
    if (!weight.trained || values_in(stage.stored_shape(weight)) == 0) return;
    const int64_t values = weight.whole_size();
    if (optimizer != OptimizerKind::adamw_8bit) {
      bytes += float_bytes * values_in(stage.stored_shape(weight));
    } else if (has_coded_moments(model, stage, weight)) {
      bytes += values + float_bytes * blocks_in(values);
    } else {
      bytes += float_bytes * values;
    }
  });
  return moments_kept_by(optimizer) * bytes;
}

StageMoments coded_layout_of(const Architecture& model, const WeightBank& bank, int64_t stage,
                             bool cuts_all) {
  const ModelStage& weights = bank.stages()[stage];
  const Sharding& sharding = bank.trained_sharding();
  StageMoments layout{.rows = rows_for(model, weights, sharding, sharding.shard_length(stage))};
  MomentRows used;
  for (const Weight& weight : weights.weights()) {
    const bool is_coded = has_coded_moments(model, weights, weight);
    const int64_t whole_blocks = is_coded ? blocks_in(weight.whole_size()) : 0;
    if (!weight.is_later_section()) layout.blocks += whole_blocks;
    const int64_t earlier_blocks = layout.blocks - whole_blocks;
    const Span values = weight.values().overlap(sharding.own(stage));
    if (!weight.trained || values.empty()) continue;
    const BlockEdges all = edges_of(weight, values);
    const auto add = [&](Span blocks, bool is_cut) {
      const int64_t step = is_cut || cuts_all ? blocks_in(chunk_values) : all.blocks;
      for (const Span part : Parts{blocks, step}) {
        MomentChunk& chunk = layout.chunks.emplace_back();
        chunk.edges = all.slice(part.begin, part.end);
        chunk.values = Span{all.start_of(part.begin), all.start_of(part.end)}.shifted(values.begin);
        chunk.weight = &weight;
        chunk.decays = weight.decays();
        chunk.row = take_rows(is_coded ? used.codes : used.wide, chunk.values.size());
        chunk.first_stage_block = earlier_blocks + chunk.edges.first_block;
        if (is_coded) chunk.scale_row = take_rows(used.scales, part.size());
        if (is_cut) chunk.peak_row = take_rows(used.peaks, part.size());
      }
    };
    const Span uncut = is_coded ? uncut_blocks(weight, all) : Span{0, all.blocks};
    add({0, uncut.begin}, true);
    add(uncut, false);
    add({uncut.end, all.blocks}, true);
  }
  ensure(used.wide <= layout.rows.wide && used.codes <= layout.rows.codes &&
             used.scales <= layout.rows.scales && used.peaks <= layout.rows.peaks,
         "a shard's moments fit the rows that every rank has for them");
  return layout;
}

}  // namespace longtune
