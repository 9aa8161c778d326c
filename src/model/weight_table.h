#pragma once

#include <string>
#include <vector>

#include "core/span.h"
#include "format/adapter.h"
#include "format/safetensors.h"

namespace longtune {

// Where a weight's first values come from. All but the first belong to an adapter. The last two
// are its own versions of a model's weight, and of some of its rows.
enum class Origin { model, lora_down, lora_up, whole_copy, token_rows };

// A rank's place among the tensor-parallel ranks, or among the stages of a pipeline.
struct AxisPlace {
  int64_t index = 0;
  int64_t count = 1;

  bool operator==(const AxisPlace&) const = default;
};

// How a weight is divided among tensor-parallel ranks.
struct TensorSplit {
  enum Axis { none, rows, columns };
  Axis axis = none;
  int64_t granule = 1;  // so many rows or columns stay together, such as those of one head
};

// A weight of any shape is handled as a matrix. Its last dimension gives the columns, and all
// others the rows: a vector is one row, and [experts, outputs, inputs] has experts * outputs rows.
int64_t rows_in(const Shape& shape);
inline int64_t values_in(const Shape& shape) { return rows_in(shape) * shape.back(); }

// The matrices that LoRA can adapt, and that can be quantized. In Transformers only the first kind
// is an nn.Linear, and the others are bare parameters.
enum class ProjectionKind {
  linear,
  router,
  // [experts, outputs, inputs]. Its A is [experts, r, inputs], and its B [experts, outputs, r].
  experts,
};

// What a module says about one of its weights.
struct WeightSpec {
  std::string name;  // within its stage
  Shape shape;       // of the whole weight; a projection is [outputs, inputs]
  TensorSplit split = {};
  Origin origin = Origin::model;
  std::optional<ProjectionKind> projection = {};
  bool is_constant = false;  // a stored number that is no parameter, and is never trained
  bool is_lookup_table = false;
  // A fused matrix is declared once for each of its sections, such as the queries' rows, so that
  // tensor-parallel ranks split each by itself. All have its name and shape. Empty for all rows.
  Span section = {};

  // Whether an earlier weight already stands for the same tensor of a file.
  bool is_later_section() const { return section.begin > 0; }
};

// A declared weight, as one tensor-parallel rank has it.
struct Weight : WeightSpec {
  size_t index = 0;  // in its table
  size_t stack = 0;  // the index of the first weight of its stack
  bool trained = false;
  Span own_rows;
  Span own_columns;
  // Of the first rank's part, which is the largest. Every rank leaves room for that much.
  int64_t most_rows = 0;
  int64_t most_columns = 0;
  int64_t padded_values = 0;  // its own, and the gap before the next weight in memory
  Span room;                  // among the stage's trained values; empty for a frozen weight

  int64_t rows() const { return own_rows.size(); }
  int64_t columns() const { return own_columns.size(); }
  Span values() const { return room.part(0, rows() * columns()); }
  int64_t whole_size() const { return values_in(shape); }
  // If not, every rank has all of it, and its gradient is the sum of theirs.
  bool is_split() const { return split.axis != TensorSplit::none; }
  // Whether the model has it without the adapter too.
  bool is_in_model() const { return origin == Origin::model || origin == Origin::whole_copy; }
  bool is_lora() const { return origin == Origin::lora_down || origin == Origin::lora_up; }
  bool holds_experts() const { return projection == ProjectionKind::experts; }
  bool is_bias() const { return name.ends_with(".bias"); }
  // Other vectors, such as attention's sinks, have names of their own.
  bool is_norm() const { return shape.size() == 1 && name.ends_with("weight"); }
  bool decays() const { return !name.ends_with("bias") && !is_norm(); }  // dt_bias too
};

// Weights that lie end to end in memory with no gaps, so that a kernel can take them as one matrix.
// Everything else, such as a file, treats them as separate weights.
using WeightStack = std::vector<Weight>;

// The weights of one kind of stage, such as a layer. Each is declared once, here, and loading,
// sharding, LoRA, the optimizer and saving all read the same entry.
class WeightTable {
 public:
  struct Rules {
    bool trains_model = false;  // LoRA's matrices are trained in any case
    AxisPlace tensor_rank = {};
    std::optional<Lora> lora = {};
    std::set<std::string> whole_copies = {};  // the weights that the adapter has its own copy of
  };

  explicit WeightTable(Rules rules) : rules_(std::move(rules)) {}

  Weight declare(const WeightSpec& spec) { return declare_stack({spec}).front(); }
  // They must be alike in their origin, and in the axis that is split.
  WeightStack declare_stack(const std::vector<WeightSpec>& specs);

  AxisPlace tensor_rank() const { return rules_.tensor_rank; }
  const std::optional<Lora>& lora() const { return rules_.lora; }
  // For a width that may be split anywhere: a granule that suits matmuls, if the width allows it.
  int64_t granule_for(int64_t width) const;

  const std::vector<Weight>& weights() const { return weights_; }
  int64_t trained_values() const { return trained_values_; }  // padding included

 private:
  Weight own_part_of(const WeightSpec& spec) const;

  Rules rules_;
  std::vector<Weight> weights_;
  int64_t trained_values_ = 0;
};

}  // namespace longtune
