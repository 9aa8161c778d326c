#pragma once

#include "model/decoder.h"

namespace longtune {

// A text's vector is a weighted sum of the final norm's outputs, with a term from each tile that
// has some of its tokens. Forward writes a row's `terms` from the decoder's output. Backward reads
// their gradients there, and replaces that output by its own.
void pool_tokens(Store& terms, const Pass& pass, Decoder& decoder, Direction direction);

}  // namespace longtune
