#pragma once

#include "format/token_store.h"

namespace longtune {

// Masked next token prediction. Only the chosen tokens keep their labels, so the next-token loss
// predicts each from the position before it.
struct Masking {
  double probability;  // that a token with a label is chosen
  bool hides_all;      // or else 80% of the chosen; 10% become a random token, and 10% stay
  int32_t mask;
  int32_t vocabulary;  // random tokens are below this

  void add_masked(TokenStore& to, Sample sample, uint64_t key) const;
};

}  // namespace longtune
