#pragma once

#include "model/decoder.h"

namespace longtune {

// Logits are the widest thing in a step, so a large vocabulary gets less than a tile at once.
int64_t tokens_scored_at_once(const Layout& layout, int64_t vocabulary);

// Adds the weighted cross-entropies of a row's trained tokens to `total`, wide [1, 1], from the
// decoder's output. Each token counts on one rank. In the backward direction it also replaces that
// output by its gradient.
//
// If `terms` has any room, each trained token has a term there and the total is left alone. Forward
// writes the token's cross-entropy, and backward reads its weight.
void score_tokens(Tensor total, Store& terms, const Pass& pass, Decoder& decoder,
                  Direction direction);

}  // namespace longtune
