#pragma once

#include <functional>
#include <string>
#include <vector>

#include "plan/rehearse.h"

namespace longtune {

// A Qwen3 with every feature that changes the engine's path: head norms, biases, grouped heads, and
// a window in its later layers. `changes` is a JSON object that is laid over its config.
Architecture tiny_model(std::optional<Lora> lora, const std::string& changes = "{}");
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
  // Each step's loss and gradient norm, an evaluation's loss, and then every gradient and trained
  // weight.
  std::vector<double> numbers;
  Footprint peak;
};

// Two AdamW steps from random weights, in arenas of the rehearsed size. `around_steps` is called
// before the first, between the two and after the second.
Outcome train(Backend& backend, const Job& job, const Layout& layout, const Batch& batch,
              const std::function<void()>& around_steps = {});

// NaN equals nothing.
inline bool same_bits(const Outcome& a, const Outcome& b) { return a.numbers == b.numbers; }

}  // namespace longtune
