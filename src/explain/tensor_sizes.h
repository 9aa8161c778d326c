#pragma once

#include <optional>
#include <string>

#include "explain/memory_message.h"
#include "explain/model_shape.h"

namespace longtune::logs {

// The tensors that grow with the batch.
enum class SuspectTensor { logits, scores, workspace, mask, mlp };

// How much it says that a size matches. Almost any size is some number of tokens.
enum class Match {
  solved,  // for some length
  within,  // for one that the stated limit allows
  round,   // for one that is too round to be chance
  stated   // for the stated batch and length
};

struct Solution {
  Match match;
  int64_t length;
  std::string
      arithmetic;  // 11.95 GiB = 25,000 tokens x 128,256 words x 4 bytes: the float32 logits
};

// What the user said of a batch.
struct Stated {
  std::optional<int64_t> batch;
  std::optional<int64_t> length;
};

// The best way for the request to be this tensor.
std::optional<Solution> solve(SuspectTensor tensor, Printed request, const ModelShape& shape,
                              Stated stated);

// The arithmetic, if the request is a matrix, a layer, the whole model or a device's share of it.
std::optional<std::string> as_parameters(Printed request, const ModelShape& shape, int64_t devices);

}  // namespace longtune::logs
