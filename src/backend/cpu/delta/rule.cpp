#define HWY_TARGET_INCLUDE "backend/cpu/delta/rule.cpp"
#include "backend/cpu/each_target.h"

#include <algorithm>
#include <atomic>
#include <cmath>

#include "backend/cpu/blocks-inl.h"
#include "backend/cpu/checks.h"
#include "backend/cpu/delta/chunk-inl.h"
#include "backend/cpu/delta/matrices-inl.h"
#include "backend/cpu/delta/subnormals.h"
#include "backend/cpu/vector_kernels-inl.h"

// The kernels that take the states of a delta rule through tokens.
HWY_BEFORE_NAMESPACE();
namespace longtune::cpu::HWY_NAMESPACE {
namespace {

// No token lengthens what it finds in a state. So once the log-decays add up to less than this,
// what was there before has shrunk by more than float32's smallest number.
constexpr double log_of_nothing = -104;

bool is_state(Tensor state, const DeltaHeads& heads) {
  return wide(state) && has_shape(state, heads.state_rows(), heads.value_dim);
}

// Whether it is empty, or has `columns` for each token.
bool fits(Tensor tensor, const DeltaInputs& in, int64_t columns) {
  return tensor.empty() || (activations(tensor) && has_shape(tensor, in.keys.rows(), columns));
}

void check(const DeltaTokens& tokens, const DeltaInputs& in) {
  const DeltaHeads& heads = in.heads;
  ensure(heads.key_heads > 0 && heads.value_heads % heads.key_heads == 0 &&
             std::max(heads.key_dim, heads.value_dim) <= DeltaHeads::largest_dim,
         "a delta rule's value heads share its key heads evenly, and are not too large");
  ensure(fits(tokens.queries, in, heads.key_width()) && fits(tokens.keys, in, heads.key_width()) &&
             fits(tokens.values, in, heads.value_width()) && wide(tokens.rates) &&
             has_shape(tokens.rates, in.keys.rows(), 2 * heads.value_heads) &&
             is_column(in.positions, DType::int32, in.keys.rows()),
         "each token of a delta rule has its heads, their float32 rates and a position");
}

// A tile's tokens in chunks. Each sample begins a new one, so no sum has terms of two samples.
class Tile {
 public:
  Tile(const DeltaInputs& in, Direction direction)
      : in_(in), direction_(direction), shelf_(in.scratch) {
    check(in, in);
    ensure(wide(in.scratch) && in.scratch.size() >= scratch_values(1),
           "a delta rule has the scratch that the back end asked for");
    edges_ = take_chunk_edges(shelf_, tokens()).data<int32_t>();
    for (int32_t token = 0; token < tokens(); ++token) {
      if (token == 0 || begins_sample(token) || token - edges_[chunks_ - 1] == chunk_tokens) {
        edges_[chunks_++] = token;
      }
    }
    edges_[chunks_] = static_cast<int32_t>(tokens());
  }

  int64_t chunks() const { return chunks_; }
  Span chunk(int64_t index) const { return {edges_[index], edges_[index + 1]}; }
  bool begins_sample(int64_t token) const { return index_at(in_.positions, token) == 0; }

  double log_decay(int64_t head, Span span) const {
    double sum = 0;
    for (int64_t token = span.begin; token < span.end; ++token) {
      sum += in_.rates.row<float>(token)[in_.heads.value_heads + head];
    }
    return sum;
  }

  // Calls body(buffers, head) for each value head. Those of one key head follow each other on one
  // thread.
  template <typename Body>
  void for_each_head(Workers& workers, const Body& body) const {
    const DeltaHeads& heads = in_.heads;
    auto threads = static_cast<int>(
        std::min(workers.threads_for(tokens() * heads.state_values()), heads.key_heads));
    while (scratch_values(threads) > in_.scratch.size()) --threads;
    std::atomic<int64_t> next = 0;
    workers.pool().run(threads, [&](int64_t task, int /*thread*/) {
      [[maybe_unused]] const WithoutSubnormals guard;
      const DeltaBuffers buffers = buffers_of(task);
      for (int64_t key_head = next++; key_head < heads.key_heads; key_head = next++) {
        clear(buffers.queries.has_products);
        clear(buffers.keys.has_products);
        const Span group = Span{0, heads.value_heads}.share(key_head, heads.key_heads);
        for (int64_t head = group.begin; head < group.end; ++head) body(buffers, head);
      }
    });
  }

 private:
  int64_t tokens() const { return in_.keys.rows(); }
  int64_t scratch_values(int threads) const {
    return delta_scratch_values(threads, in_.heads, tokens(), direction_);
  }

  DeltaBuffers buffers_of(int64_t task) const {
    Shelf rest = shelf_;
    for (;; --task) {
      const DeltaBuffers buffers{rest, in_.heads, tokens(), direction_};
      if (task == 0) return buffers;
    }
  }

  const DeltaInputs& in_;
  Direction direction_;
  Shelf shelf_;
  int32_t* edges_ = nullptr;
  int64_t chunks_ = 0;
};

// S^T before a chunk, or nothing where S = 0. Any other chunk but the first follows a whole one, so
// no two of them share a place.
Tensor kept_state(const DeltaBuffers& buffers, const Tile& tile, Span chunk) {
  if (tile.begins_sample(chunk.begin)) return {};
  return head_rows(buffers.kept_states, chunk.begin / chunk_tokens, buffers.state.columns());
}

// The recurrence cannot be run backwards, so the backward pass first goes forward once more.
void keep_states(const DeltaBuffers& buffers, const Tile& tile, DeltaInputs in, int64_t head) {
  in.queries = {};
  for (int64_t index = 0; index < tile.chunks(); ++index) {
    const Span tokens = tile.chunk(index);
    if (const Tensor kept = kept_state(buffers, tile, tokens); kept.empty()) {
      clear(buffers.state);
    } else {
      transpose(kept, buffers.state);
    }
    const Chunk chunk{buffers, in, head, tokens};
    chunk.find_updates(buffers.kept_errors.slice(tokens), buffers.state);
    chunk.advance(buffers.state);
  }
}

// The recurrence as delta_rule.h has it, in two passes over the state. `out` has one row.
void decode_head(Tensor out, Tensor state, const DeltaInputs& in, int64_t token, int64_t head,
                 ThreadBuffers scratch) {
  const DeltaHeads& heads = in.heads;
  const auto staged = [&](Tensor all, int64_t which, int64_t dim) {
    return stage(scratch.take(1, dim), head_columns(all.slice({token, token + 1}), which, dim));
  };
  const int64_t key_head = head / (heads.value_heads / heads.key_heads);
  const Tensor query = staged(in.queries, key_head, heads.key_dim);
  const Tensor key = staged(in.keys, key_head, heads.key_dim);
  const Row value{staged(in.values, head, heads.value_dim), 0};
  const Floats strength = splat(in.rates.row<float>(token)[head]);
  const Floats decay = splat(std::exp(in.rates.row<float>(token)[heads.value_heads + head]));
  if (index_at(in.positions, token) == 0) clear(state);

  const Tensor sums = scratch.take(2, round_up(heads.value_dim, lanes));
  clear(sums);
  auto* update = sums.row<float>(0);
  auto* output = sums.row<float>(1);
  for (int64_t i = 0; i < heads.key_dim; ++i) {
    const Row row{state, i};
    const Floats key_i = splat(key.data<float>()[i]);
    for (const Span at : Vectors{heads.value_dim}) {
      store(update + at.begin, hn::MulAdd(key_i, row.load(at), load(update + at.begin)));
    }
  }
  for (const Span at : Vectors{heads.value_dim}) {
    store(update + at.begin,
          strength * hn::NegMulAdd(decay, load(update + at.begin), value.load(at)));
  }
  for (int64_t i = 0; i < heads.key_dim; ++i) {
    const Row row{state, i};
    const Floats key_i = splat(key.data<float>()[i]);
    const Floats query_i = splat(query.data<float>()[i]);
    for (const Span at : Vectors{heads.value_dim}) {
      const Floats next = hn::MulAdd(decay, row.load(at), key_i * load(update + at.begin));
      row.store(at, next);
      store(output + at.begin, hn::MulAdd(query_i, next, load(output + at.begin)));
    }
  }
  copy(out, sums.slice({1, 2}).slice_columns({0, heads.value_dim}));
}

}  // namespace

void VectorKernels::delta_rule(Tensor out, Tensor state, DeltaInputs in) {
  const Tile tile{in, Direction::forward};
  ensure(is_state(state, in.heads) && fits(out, in, in.heads.value_width()),
         "a delta rule has a float32 state, and an output for each value");
  tile.for_each_head(workers_, [&](const DeltaBuffers& buffers, int64_t head) {
    const Tensor own = head_rows(state, head, in.heads.key_dim);
    copy(buffers.state, own);
    for (int64_t index = 0; index < tile.chunks(); ++index) {
      const Span tokens = tile.chunk(index);
      if (tile.begins_sample(tokens.begin)) clear(buffers.state);
      const Chunk chunk{buffers, in, head, tokens};
      chunk.find_updates(buffers.values.first(tokens.size()), buffers.state);
      chunk.write_outputs(out, buffers.state);
      chunk.advance(buffers.state);
    }
    copy(own, buffers.state);
  });
}

// The last state is linear in the first one and in the values, so the backward pass from dS' = I
// finds the map: matrix = dS^T and offset = dV^T V. That takes three products of the state's size,
// where carrying both parts forward would take four.
void VectorKernels::delta_rule_map(StateMap map, DeltaInputs in) {
  in.queries = {};
  const Tile tile{in, Direction::forward};
  const int64_t key_dim = in.heads.key_dim;
  ensure(is_state(map.offset, in.heads) && wide(map.matrix) &&
             has_shape(map.matrix, in.heads.state_rows(), key_dim),
         "a map has a square float32 matrix and an offset for each head");
  tile.for_each_head(workers_, [&](const DeltaBuffers& buffers, int64_t head) {
    const Tensor d_state = buffers.d_state.slice_columns({0, key_dim});
    const Tensor offset = buffers.state;
    clear(offset);
    clear(d_state);
    for (int64_t i = 0; i < key_dim; ++i) d_state.row<float>(i)[i] = 1;
    double log_decay = 0;
    bool forgets = false;
    for (int64_t index = tile.chunks() - 1; index >= 0 && !forgets; --index) {
      const Span tokens = tile.chunk(index);
      const Chunk chunk{buffers, in, head, tokens};
      const Tensor values = buffers.values.first(tokens.size());
      copy(values, chunk.value_part(in.values));
      negate(values);  // since dE is -dV
      product(offset, transposed(chunk.find_d_errors(d_state, {})), values, 1);
      log_decay += tile.log_decay(head, tokens);
      forgets = tile.begins_sample(tokens.begin) || log_decay < log_of_nothing;
      if (!forgets) chunk.retreat(d_state);
    }
    copy(head_rows(map.offset, head, key_dim), offset);
    const Tensor matrix = head_rows(map.matrix, head, key_dim);
    if (forgets) return clear(matrix);
    transpose(matrix, d_state);
  });
}

void VectorKernels::delta_rule_backward(DeltaTokens gradients, Tensor d_state, Tensor d_out,
                                        Tensor state, DeltaInputs in) {
  const Tile tile{in, Direction::backward};
  check(gradients, in);
  ensure(is_state(state, in.heads) && is_state(d_state, in.heads) &&
             fits(d_out, in, in.heads.value_width()),
         "a delta rule's state and output have gradients of their shapes");
  tile.for_each_head(workers_, [&](const DeltaBuffers& buffers, int64_t head) {
    copy(buffers.state, head_rows(state, head, in.heads.key_dim));
    keep_states(buffers, tile, in, head);
    const Tensor own = head_rows(d_state, head, in.heads.key_dim);
    const Tensor carried = buffers.d_state.slice_columns({0, in.heads.value_dim});
    copy(carried, own);
    for (int64_t index = tile.chunks() - 1; index >= 0; --index) {
      const Span tokens = tile.chunk(index);
      const Chunk chunk{buffers, in, head, tokens};
      chunk.find_d_errors(carried, d_out);
      chunk.write_gradients(gradients, buffers.kept_errors.slice(tokens),
                            kept_state(buffers, tile, tokens), carried);
      if (tile.begins_sample(tokens.begin)) {
        clear(carried);
      } else {
        chunk.retreat(carried);
      }
    }
    copy(own, carried);
  });
}

// Only the chunks that still remember the first state have a part in its gradient.
void VectorKernels::delta_state_backward(Tensor d_state, Tensor d_out, DeltaInputs in) {
  const Tile tile{in, Direction::forward};  // It keeps no states.
  ensure(is_state(d_state, in.heads) && fits(d_out, in, in.heads.value_width()),
         "a delta rule's state and output have gradients of their shapes");
  tile.for_each_head(workers_, [&](const DeltaBuffers& buffers, int64_t head) {
    int64_t reached = 0;
    for (double log_decay = 0; reached < tile.chunks(); ++reached) {
      if (tile.begins_sample(tile.chunk(reached).begin) || log_decay < log_of_nothing) break;
      log_decay += tile.log_decay(head, tile.chunk(reached));
    }
    const Tensor own = head_rows(d_state, head, in.heads.key_dim);
    const Tensor carried = buffers.d_state.slice_columns({0, in.heads.value_dim});
    if (reached < tile.chunks()) clear(own);
    copy(carried, own);
    for (int64_t index = reached - 1; index >= 0; --index) {
      const Chunk chunk{buffers, in, head, tile.chunk(index)};
      chunk.find_d_errors(carried, d_out);
      chunk.retreat(carried);
    }
    copy(own, carried);
  });
}

void VectorKernels::decode_delta_rule(Tensor out, Tensor states, DeltaInputs in, Tensor slots) {
  check(in, in);
  const DeltaHeads& heads = in.heads;
  ensure(wide(states) && states.columns() == heads.state_values() &&
             fits(out, in, heads.value_width()) && are_indices(slots, out.rows(), states.rows()),
         "each decoded token has a slot with a float32 state");
  const int64_t threads = workers_.threads_for(3 * out.rows() * heads.state_values());
  workers_.for_each_task(
      out.rows() * heads.value_heads, threads, [&](int64_t task, ThreadBuffers scratch) {
        [[maybe_unused]] const WithoutSubnormals guard;
        const int64_t token = task / heads.value_heads;
        const int64_t head = task % heads.value_heads;
        const Tensor state = head_rows(states, index_at(slots, token), 1)
                                 .reshaped(heads.state_rows(), heads.value_dim);
        decode_head(head_columns(out.slice({token, token + 1}), head, heads.value_dim),
                    head_rows(state, head, heads.key_dim), in, token, head, scratch);
      });
}

void VectorKernels::add_head_products(Tensor out, Factor a, Tensor b, int64_t heads) {
  const int64_t dim = a.tensor.columns();
  ensure(wide(out, a.tensor, b) && same_shape(out, b) && out.rows() == heads * dim &&
             a.tensor.rows() == out.rows() &&
             std::max(dim, out.columns()) <= DeltaHeads::largest_dim,
         "each head has a square float32 matrix, and one that it can multiply");
  workers_.for_each_task(
      heads, workers_.threads_for(dim * out.size()), [&](int64_t head, ThreadBuffers scratch) {
        [[maybe_unused]] const WithoutSubnormals guard;
        Factor left = a;
        left.tensor = head_rows(a.tensor, head, dim);
        const Tensor room = scratch.take(dim, round_up(b.columns(), panel_width));
        multiply(head_rows(out, head, dim), left, pack(room, head_rows(b, head, dim)), Write::add);
      });
}

}  // namespace longtune::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
