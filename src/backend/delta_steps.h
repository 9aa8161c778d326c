#pragma once

#include <vector>

#include "backend/kernels.h"

namespace longtune {

// What DeltaSteps works in, all of it wide. Each tensor has a matrix for every value head of every
// chunk, one below the other, and the heads of one chunk come together. Zeros pad the last chunk,
// and pad both dims to a multiple of 8. In the comments, i and j are tokens of one chunk.
struct DeltaScratch {
  // Columns. A decay is 0 if a sample begins on the way.
  Tensor strengths;
  Tensor from_start;  // the decay of the incoming state, up to and with token i
  Tensor to_end;      // the decay over the tokens after i

  // Squares, which are 0 above the diagonal.
  Tensor decays;        // over the tokens after j, up to and with i
  Tensor query_scores;  // query i . key j, decayed
  Tensor key_scores;    // key i . key j, decayed; 0 on the diagonal too
  Tensor solution;      // inverse * diag(strengths)

  // As wide as a key.
  Tensor queries;
  Tensor queries_from_start;
  Tensor keys;
  Tensor keys_from_start;
  Tensor keys_to_end;
  Tensor writing_keys;  // solution^T keys_to_end

  // As wide as a value.
  Tensor values;   // and then their errors: each less what the incoming state recalls for its key
  Tensor updates;  // solution * errors, which is what each token adds to the state under its key
  Tensor outputs;  // or their gradient

  // A chunk turns S into (its last from_start) * S + transitions * S + an offset.
  Tensor transitions;
  Tensor states;  // the offsets, and then the incoming states

  // Only the backward pass has the rest.
  Tensor inverse;  // of I + diag(strengths) * key_scores
  Tensor d_query_scores;
  Tensor d_key_scores;
  Tensor d_updates;
  Tensor d_errors;  // before the strengths multiply it
  Tensor d_states;  // as `states`, for the gradients of the outgoing states
  // Columns: the parts of the rates' gradients that come through each token's own rows.
  Tensor d_strengths;
  Tensor d_log_from_start;
  Tensor d_log_to_end;
};

// Takes a state through all of a piece's chunks in turn, in float32.
struct DeltaScan {
  Tensor last;   // may be `first`, or empty
  Tensor first;  // If empty, it is `diagonal` times the identity.
  double diagonal = 0;
  Tensor offsets = {};   // empty for zeros
  bool records = false;  // Whether each offset is replaced by the state that came into its chunk.
  // Backward, the last chunk comes first and the transitions are transposed.
  Direction direction = Direction::forward;

  int64_t columns() const { return (first.empty() ? last : first).columns(); }
};

// A delta rule in its chunked form, as a GPU runs it. Within a chunk, tokens meet through scores as
// they do in attention, and only a scan goes from chunk to chunk. A tile is taken in pieces of
// several chunks, which bounds the scratch.
//
// This class has the equations. The CUDA back end launches their steps, and a rehearsal counts
// them.
class DeltaSteps {
 public:
  static constexpr int64_t chunk_tokens = 64;
  // Chunks times value heads, in a piece. That gives each multiprocessor a few matrices.
  static constexpr int64_t most_matrices = 384;

  static int64_t scratch_values(const DeltaHeads& heads, int64_t tokens, Direction direction);

  explicit DeltaSteps(const DeltaInputs& in) : tile_(in) {}
  virtual ~DeltaSteps() = default;

  // As the kernels of these names in kernel_list.inc.
  void delta_rule(Tensor out, Tensor state);
  void delta_rule_map(StateMap map);
  void delta_rule_backward(DeltaTokens gradients, Tensor d_state, Tensor d_out, Tensor state);
  void delta_state_backward(Tensor d_state, Tensor d_out);

 protected:
  // Copies of some tokens' heads. Those that are not wanted are empty.
  struct Stacks {
    Tensor plain;
    Tensor from_start = {};
    Tensor to_end = {};
  };

  // These describe the current piece.
  const DeltaHeads& heads() const { return tile_.heads; }
  int64_t matrices() const { return scratch_.strengths.rows() / chunk_tokens; }
  const DeltaScratch& scratch() const { return scratch_; }

 private:
  // out = or += scale * a b, matrix by matrix.
  virtual void multiply(Tensor out, Factor a, Factor b, Write write, double scale) = 0;
  // Fills the three columns and `decays`.
  virtual void find_decays(Tensor rates, Tensor positions) = 0;
  // Gives each value head its head of `tokens`.
  virtual void stack(Stacks stacks, Tensor tokens, int64_t head_dim) = 0;
  // Each head of `tokens` = the sum over the value heads that share it.
  virtual void unstack(Tensor tokens, Tensor stacked, int64_t head_dim) = 0;
  // Decays the scores, and finds `solution` and `inverse`.
  virtual void solve() = 0;
  virtual void scan(const DeltaScan& scan) = 0;
  // The three stacks of decayed queries and keys hold their own gradients, of which that of
  // keys_from_start lacks a factor of -strengths. This fills the three columns of gradients, and
  // leaves in queries_from_start and keys_from_start the queries' and keys' gradients so far.
  virtual void differentiate_rows(Tensor d_values) = 0;
  // d_query_scores holds its gradient, and d_key_scores that of diag(strengths) * key_scores. They
  // become the gradients of the bare dot products, the second with its transpose added.
  virtual void differentiate_scores(Tensor d_rates) = 0;

  void assign(Tensor out, Factor a, Factor b, double scale = 1);
  void add(Tensor out, Factor a, Factor b, double scale = 1);

  std::vector<Span> pieces() const;
  Tensor edge_state(int64_t token) const;  // before the piece that begins there
  void begin(Span piece, Direction direction, bool has_queries);
  void find_offsets(Span piece);
  void find_updates(Span piece, Tensor last, Tensor first);
  void scan_backward(Tensor d_state, Tensor d_out, bool records);
  void differentiate(Span piece, const DeltaTokens& gradients);

  DeltaInputs tile_;
  DeltaScratch scratch_;
};

}  // namespace longtune
