#include "backend/delta_steps.h"

#include <algorithm>
#include <ranges>

#include "core/error.h"

namespace longtune {
namespace {

// cuBLAS's fast kernels need aligned rows, and they are fastest on aligned matrices.
constexpr int64_t delta_dim_multiple = 8;
constexpr int64_t delta_alignment_values = 64;

int64_t tokens_a_piece(const DeltaHeads& heads) {
  return std::max<int64_t>(DeltaSteps::most_matrices / heads.value_heads, 1) *
         DeltaSteps::chunk_tokens;
}

// The scratch begins with the states between a tile's pieces, which only the backward pass keeps.
int64_t edge_values(const DeltaHeads& heads, int64_t tokens, Direction direction) {
  if (direction == Direction::forward) return 0;
  return (divide_up(tokens, tokens_a_piece(heads)) - 1) * heads.state_values();
}

// `take(rows, columns)` gives each tensor, for a piece of so many tokens.
template <typename Take>
DeltaScratch lay_out_piece(const DeltaHeads& heads, int64_t tokens, Direction direction,
                           Take take) {
  using Scratch = DeltaScratch;
  constexpr int64_t chunk = DeltaSteps::chunk_tokens;
  const int64_t matrices = divide_up(tokens, chunk) * heads.value_heads;
  const int64_t key_dim = round_up(heads.key_dim, delta_dim_multiple);
  const int64_t value_dim = round_up(heads.value_dim, delta_dim_multiple);
  Scratch scratch;
  const auto place = [&](int64_t rows, int64_t columns,
                         std::initializer_list<Tensor Scratch::*> tensors) {
    for (const auto tensor : tensors) scratch.*tensor = take(matrices * rows, columns);
  };
  place(chunk, 1, {&Scratch::strengths, &Scratch::from_start, &Scratch::to_end});
  place(chunk, chunk,
        {&Scratch::decays, &Scratch::query_scores, &Scratch::key_scores, &Scratch::solution});
  place(chunk, key_dim,
        {&Scratch::queries, &Scratch::queries_from_start, &Scratch::keys, &Scratch::keys_from_start,
         &Scratch::keys_to_end, &Scratch::writing_keys});
  place(chunk, value_dim, {&Scratch::values, &Scratch::updates, &Scratch::outputs});
  place(key_dim, key_dim, {&Scratch::transitions});
  place(key_dim, value_dim, {&Scratch::states});
  if (direction == Direction::forward) return scratch;
  place(chunk, 1, {&Scratch::d_strengths, &Scratch::d_log_from_start, &Scratch::d_log_to_end});
  place(chunk, chunk, {&Scratch::inverse, &Scratch::d_query_scores, &Scratch::d_key_scores});
  place(chunk, value_dim, {&Scratch::d_updates, &Scratch::d_errors});
  place(key_dim, value_dim, {&Scratch::d_states});
  return scratch;
}

}  // namespace

int64_t DeltaSteps::scratch_values(const DeltaHeads& heads, int64_t tokens, Direction direction) {
  int64_t values = edge_values(heads, tokens, direction) + delta_alignment_values;
  lay_out_piece(heads, std::min(tokens, tokens_a_piece(heads)), direction,
                [&](int64_t rows, int64_t columns) {
                  values += rows * columns;
                  return Tensor{};
                });
  return values;
}

void DeltaSteps::delta_rule(Tensor out, Tensor state) {
  const DeltaScratch& s = scratch_;
  for (const Span piece : pieces()) {
    begin(piece, Direction::forward, /*has_queries=*/true);
    find_updates(piece, state, state);
    assign(s.outputs, s.queries_from_start, s.states);
    add(s.outputs, s.query_scores, s.updates);
    unstack(out.slice(piece), s.outputs, heads().value_dim);
  }
}

void DeltaSteps::delta_rule_map(StateMap map) {
  StateMap so_far;
  for (const Span piece : pieces()) {
    begin(piece, Direction::forward, /*has_queries=*/false);
    find_offsets(piece);
    scan({.last = map.matrix, .first = so_far.matrix, .diagonal = 1});
    scan({.last = map.offset, .first = so_far.offset, .offsets = scratch_.states});
    so_far = map;
  }
}

void DeltaSteps::delta_rule_backward(DeltaTokens gradients, Tensor d_state, Tensor d_out,
                                     Tensor state) {
  const auto state_before = [&](Span piece) {
    return piece.begin == 0 ? state : edge_state(piece.begin);
  };
  for (const Span piece : pieces()) {
    if (piece.end == d_out.rows()) break;
    begin(piece, Direction::backward, /*has_queries=*/false);
    find_offsets(piece);
    scan({.last = edge_state(piece.end), .first = state_before(piece), .offsets = scratch_.states});
  }
  for (const Span piece : pieces() | std::views::reverse) {
    begin(piece, Direction::backward, /*has_queries=*/true);
    find_updates(piece, {}, state_before(piece));
    scan_backward(d_state, d_out.slice(piece), /*records=*/true);
    differentiate(piece, gradients);
  }
}

void DeltaSteps::delta_state_backward(Tensor d_state, Tensor d_out) {
  for (const Span piece : pieces() | std::views::reverse) {
    begin(piece, Direction::backward, /*has_queries=*/true);
    scan_backward(d_state, d_out.slice(piece), /*records=*/false);
  }
}

void DeltaSteps::assign(Tensor out, Factor a, Factor b, double scale) {
  multiply(out, a, b, Write::assign, scale);
}

void DeltaSteps::add(Tensor out, Factor a, Factor b, double scale) {
  multiply(out, a, b, Write::add, scale);
}

std::vector<Span> DeltaSteps::pieces() const {
  std::vector<Span> all;
  for (const Span piece : Parts{{0, tile_.keys.rows()}, tokens_a_piece(heads())}) {
    all.push_back(piece);
  }
  return all;
}

Tensor DeltaSteps::edge_state(int64_t token) const {
  const int64_t end = token / tokens_a_piece(heads()) * heads().state_values();
  return tile_.scratch.slice_columns({end - heads().state_values(), end})
      .reshaped(heads().state_rows(), heads().value_dim);
}

// All that depends on neither the values nor the state.
void DeltaSteps::begin(Span piece, Direction direction, bool has_queries) {
  const int64_t tokens = tile_.keys.rows();
  ensure(tile_.scratch.size() >= scratch_values(heads(), tokens, direction),
         "a delta rule has its scratch");
  const auto lead = static_cast<int64_t>(tile_.scratch.address() / sizeof(float));
  int64_t used =
      round_up(lead + edge_values(heads(), tokens, direction), delta_alignment_values) - lead;
  scratch_ = lay_out_piece(heads(), piece.size(), direction, [&](int64_t rows, int64_t columns) {
    used += rows * columns;
    return tile_.scratch.slice_columns({used - rows * columns, used}).reshaped(rows, columns);
  });

  const DeltaScratch& s = scratch_;
  find_decays(tile_.rates.slice(piece), tile_.positions.slice(piece));
  stack({s.keys, s.keys_from_start, s.keys_to_end}, tile_.keys.slice(piece), heads().key_dim);
  assign(s.key_scores, s.keys, transposed(s.keys));
  if (has_queries) {
    stack({s.queries, s.queries_from_start}, tile_.queries.slice(piece), heads().key_dim);
    assign(s.query_scores, s.queries, transposed(s.keys));
  } else {
    scratch_.query_scores = scratch_.inverse = {};
  }
  solve();
  assign(s.writing_keys, transposed(s.solution), s.keys_to_end);
  assign(s.transitions, transposed(s.writing_keys), s.keys_from_start, -1);
}

void DeltaSteps::find_offsets(Span piece) {
  const DeltaScratch& s = scratch_;
  stack({s.values}, tile_.values.slice(piece), heads().value_dim);
  assign(s.states, transposed(s.writing_keys), s.values);
}

void DeltaSteps::find_updates(Span piece, Tensor last, Tensor first) {
  const DeltaScratch& s = scratch_;
  find_offsets(piece);
  scan({.last = last, .first = first, .offsets = s.states, .records = true});
  add(s.values, s.keys_from_start, s.states, -1);
  assign(s.updates, s.solution, s.values);
}

// A chunk's offset is the gradient that its own outputs give its incoming state.
void DeltaSteps::scan_backward(Tensor d_state, Tensor d_out, bool records) {
  const DeltaScratch& s = scratch_;
  stack({s.outputs}, d_out, heads().value_dim);
  assign(s.d_updates, transposed(s.query_scores), s.outputs);
  assign(s.d_errors, transposed(s.solution), s.d_updates);
  assign(s.d_states, transposed(s.queries_from_start), s.outputs);
  add(s.d_states, transposed(s.keys_from_start), s.d_errors, -1);
  scan({.last = d_state,
        .first = d_state,
        .offsets = s.d_states,
        .records = records,
        .direction = Direction::backward});
}

void DeltaSteps::differentiate(Span piece, const DeltaTokens& gradients) {
  const DeltaScratch& s = scratch_;
  add(s.d_updates, s.keys_to_end, s.d_states);
  assign(s.d_errors, transposed(s.inverse), s.d_updates);
  assign(s.d_query_scores, s.outputs, transposed(s.updates));
  assign(s.d_key_scores, s.d_errors, transposed(s.updates), -1);

  // Nothing reads the decayed stacks any more, so their gradients take their places.
  const Tensor d_queries = s.queries_from_start;
  const Tensor d_keys = s.keys_from_start;
  assign(d_queries, s.outputs, transposed(s.states));
  assign(d_keys, s.d_errors, transposed(s.states));
  assign(s.keys_to_end, s.updates, transposed(s.d_states));
  differentiate_rows(gradients.values.slice(piece));
  differentiate_scores(gradients.rates.slice(piece));

  add(d_queries, s.d_query_scores, s.keys);
  add(d_keys, transposed(s.d_query_scores), s.queries);
  add(d_keys, s.d_key_scores, s.keys);
  unstack(gradients.queries.slice(piece), d_queries, heads().key_dim);
  unstack(gradients.keys.slice(piece), d_keys, heads().key_dim);
}

}  // namespace longtune
