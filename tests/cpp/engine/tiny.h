#pragma once

#include <functional>
#include <string>
#include <vector>

#include "plan/rehearse.h"

namespace longtune {

// A Qwen3 with every feature that changes the engine's path: head norms, biases, grouped heads, and
// a window in its later layers. `changes` is a JSON object that is laid over its config, and may
// have the key "bidirectional".
Architecture tiny_model(std::optional<Lora> lora, const std::string& changes = "{}");
// Five layers with all that Gemma 4 hands from one to another: per-layer embeddings, and keys and
// values that two layers lend and three borrow. Its MLPs are fused, as Phi's are.
Architecture tiny_linked_model(bool with_lora);
// Five layers with sinks: a dense one among four kinds of mixture, each with 3 of 7 experts.
Architecture tiny_mixture(bool with_lora, const QuantizationRule& quantization = {});
// Four delta-rule layers, of both of Qwen's forms, around one with gated attention.
Architecture tiny_hybrid(bool with_lora, const QuantizationRule& quantization = {});
Lora tiny_lora();  // on every projection, with dropout

Homes all_at(Home home);

// Random samples of these lengths, with about a third of their tokens untrained.
class Batch {
 public:
  Batch(const std::vector<int64_t>& lengths, int64_t vocabulary);

  const std::vector<Sample>& samples() const { return samples_; }
  int64_t tokens() const { return store_.tokens(); }

 private:
  TokenStore store_;
  std::vector<Sample> samples_;
};

struct Outcome {
  static constexpr size_t scalars = 5;

  // Each step's loss and gradient norm, an evaluation's loss, and then every gradient and trained
  // weight. Of those, a rank has zeros for the values that another stores.
  std::vector<double> numbers;
  std::vector<Span> tensors;  // among the numbers
  Footprint peak;
};

// The same weights under every layout.
void randomise(ModelWeights& weights);

// Two steps from random weights, in arenas of the rehearsed size. `around_steps` is called before
// the first, between the two and after the second.
Outcome train(Backend& backend, const Job& job, const Layout& layout, const Batch& batch,
              const std::function<void()>& around_steps = {}, Network& network = no_network());

// Runs `train_rank` on a thread for each rank, and joins what they have. The peak is the first's.
Outcome on_mesh(Mesh mesh, const std::function<Outcome(Rank)>& train_rank);

// The loss within 1e-5, and every tensor within 1e-4 by relative norm.
void expect_parity(const Outcome& outcome, const Outcome& expected);

// Euclidean, over all their numbers.
double distance(const Outcome& some, const Outcome& other);

// NaN equals nothing.
inline bool same_bits(const Outcome& a, const Outcome& b) { return a.numbers == b.numbers; }

// With every copy and every exchange put off until its wait.
Outcome train_deferred(const Job& job, const Layout& layout, const Batch& batch);

}  // namespace longtune
