#pragma once

#include <optional>
#include <string>

#include "explain/memory_message.h"
#include "explain/model_shape.h"

namespace longtune::logs {

// The tensors that grow with the batch.
enum class SuspectTensor { logits, scores, workspace, mask, mlp };

// How significant it is that a size matches, weakest first. Almost any size matches some length.
enum class Match {
  solved,  // It matches at some length.
  within,  // It matches at a length within the job's maximum.
  round,   // It matches at a length that is too round to be an accident.
  stated   // It matches at exactly the job's batch size and length.
};

struct Solution {
  Match match;
  int64_t length;
  std::string arithmetic;  // such as "11.95 GiB = 25,000 tokens x ...: the float32 logits"
};

// The job's batch size and maximum length, if the log or the options give them.
struct Stated {
  std::optional<int64_t> batch;
  std::optional<int64_t> length;
};

// Finds the most significant batch size, length and dtype that give this tensor the requested size.
std::optional<Solution> solve(SuspectTensor tensor, Printed request, const ModelShape& shape,
                              Stated stated);

// Shows the arithmetic, if the size is that of a weight matrix, a layer, the model or its shard.
std::optional<std::string> as_parameters(Printed request, const ModelShape& shape, int64_t devices);

}  // namespace longtune::logs
