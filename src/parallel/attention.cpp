#include "parallel/attention.h"

#include <limits>

#include "parallel/blocks.h"

namespace longtune {
namespace {

// No two query tiles see the same keys.
int64_t each_its_own_kind(int64_t index) { return index; }

// Calls `body(key tile, its blocks)` for each tile that `query` sees, earliest first.
template <typename Body>
void each_key_tile(const Pass& pass, const Tile& query, Window window, Body body) {
  const Row& row = pass.row;
  const auto first_seen_by = [&](Span queries) {
    return row.tile_of(first_key(row.boundaries(), queries.begin, window));
  };
  const auto blocks = [&](int64_t key) {
    return blocks_between(row.boundaries(), query.tokens, row.tile(key), window);
  };
  // Tiles that equally many queries see whole are alike. The few at either end are not.
  const auto kind = [&](int64_t key) {
    const std::vector<Block> calls = blocks(key);
    const Block& call = calls.back();
    const bool seen_whole = !call.left && !call.right && call.keys == row.tile(key);
    return seen_whole ? call.queries.size() : -1 - key;
  };
  pass.device.repeat({first_seen_by(query.tokens), query.index + 1}, kind, [&](int64_t key) {
    Span next = row.tile(key + 1);
    if (key == query.index && !next.empty()) next = row.tile(first_seen_by(next));
    body(Tile{key, row.tile(key), next}, blocks(key));
  });
}

// A block's part of the matrices of its two tiles.
class BlockView {
 public:
  BlockView(const Block& block, const Tile& query, const Tile& key)
      : block_(block),
        queries_(block.queries.shifted(-query.tokens.begin)),
        keys_(block.keys.shifted(-key.tokens.begin)) {}

  Tensor by_query(Tensor tile) const { return tile.slice(queries_); }
  Tensor keys(Tensor both) const { return half(both, 0); }
  Tensor values(Tensor both) const { return half(both, 1); }

  AttentionInputs inputs(Tensor queries, Tensor keys_values, int64_t head_dim) const {
    return {by_query(queries), keys(keys_values), values(keys_values), head_dim, block_.mask()};
  }

 private:
  Tensor half(Tensor both, int64_t which) const {
    return both.slice(keys_).slice_columns(Span{0, both.columns()}.part(which, both.columns() / 2));
  }

  const Block& block_;
  Span queries_;
  Span keys_;
};

}  // namespace

void RowAttention::forward(const Pass& pass) const {
  Kernels& kernels = pass.kernels();
  pass.each_tile(each_its_own_kind, [&](const Tile& query) {
    const Lease q = queries.read(query);
    const Lease sums = log_sum_exp.write(query);
    Scratch scratch{pass, query};
    const Tensor merged = scratch.take_wide("attention.merged", q.columns());
    kernels.fill(merged, 0);
    kernels.fill(sums, -std::numeric_limits<double>::infinity());

    each_key_tile(pass, query, window, [&](const Tile& key, const std::vector<Block>& blocks) {
      const Lease kv = keys_values.read(key);
      for (const Block& block : blocks) {
        const BlockView view{block, query, key};
        kernels.attention({view.by_query(merged), view.by_query(sums)},
                          view.inputs(q, kv, head_dim));
      }
    });
    kernels.convert(outputs.write(query), merged);
  });
}

void RowAttention::backward(const Pass& pass, Tiled gradients, Tiled d_keys_values) const {
  Kernels& kernels = pass.kernels();
  pass.each_tile([&](const Tile& tile) { kernels.fill(d_keys_values.write(tile), 0); });

  pass.each_tile(each_its_own_kind, [&](const Tile& query) {
    const Lease q = queries.read(query);
    const Lease out = outputs.read(query);
    const Lease sums = log_sum_exp.read(query);
    const Lease gradient = gradients.update(query);
    Scratch scratch{pass, query};
    const Tensor d_q = scratch.take_wide("attention.d_queries", q.columns());
    kernels.fill(d_q, 0);

    each_key_tile(pass, query, window, [&](const Tile& key, const std::vector<Block>& blocks) {
      const Lease kv = keys_values.read(key);
      const Lease d_kv = d_keys_values.update(key);
      for (const Block& block : blocks) {
        const BlockView view{block, query, key};
        kernels.attention_backward(
            {view.by_query(d_q), view.keys(d_kv), view.values(d_kv)}, view.by_query(gradient),
            {view.by_query(out), view.by_query(sums)}, view.inputs(q, kv, head_dim));
      }
    });
    kernels.convert(gradient, d_q);
  });
}

}  // namespace longtune
