#pragma once

#include <string>
#include <vector>

#include "format/adapter.h"

namespace longtune {

// Where a weight's first values come from.
enum class Origin { model, lora_down, lora_up };

// A rank's place on an axis of the mesh.
struct AxisPlace {
  int64_t index = 0;
  int64_t count = 1;
};

// How the tensor axis shares a weight out. A vector is one row.
struct TensorSplit {
  enum Axis { none, rows, columns };

  Axis axis = none;
  int64_t granule = 1;  // what stays together, such as a head
};

// Of a matrix or a vector.
inline int64_t rows_in(const Shape& shape) { return shape.size() == 2 ? shape.front() : 1; }
inline int64_t values_in(const Shape& shape) { return rows_in(shape) * shape.back(); }

struct Weight {
  std::string name;  // within its stage
  Shape shape;       // of the whole; a matrix is [outputs, inputs]
  Origin origin = Origin::model;
  bool trained = false;
  // Every share has all of a weight that is not split, and its gradient is the sum of theirs.
  TensorSplit::Axis split = TensorSplit::none;
  Span own_rows;
  Span own_columns;
  // Among the stage's trained values, or among its frozen ones. It is the same in every share.
  Span room;

  int64_t rows() const { return own_rows.size(); }
  int64_t columns() const { return own_columns.size(); }
  Span values() const { return room.part(0, rows() * columns()); }
  int64_t whole_size() const { return values_in(shape); }
  // Biases and norms do not.
  bool decays() const { return shape.size() == 2; }
};

// The weights of a series of alike stages, such as the layers. Each is declared once, here, and
// loading, sharding, LoRA, the optimizer and saving all read the same row.
class WeightTable {
 public:
  // `stages` are the prefixes of the stages' names in a model file.
  WeightTable(std::vector<std::string> stages, bool trains_model, AxisPlace share,
              std::optional<Lora> lora = {})
      : stages_(std::move(stages)),
        trains_model_(trains_model),
        share_(share),
        lora_(std::move(lora)) {}

  Weight declare(std::string name, Shape shape, TensorSplit split = {},
                 Origin origin = Origin::model);

  AxisPlace share() const { return share_; }
  // For a width that may be cut anywhere: as much as suits matrix products, if there is enough.
  int64_t granule_for(int64_t width) const;

  int64_t stages() const { return std::ssize(stages_); }
  const std::vector<Weight>& weights() const { return weights_; }
  // Of one stage, padding included.
  int64_t trained_values() const { return trained_values_; }
  int64_t frozen_values() const { return frozen_values_; }
  // As a model or an adapter file has it.
  std::string stored_name(int64_t stage, const Weight& weight) const;
  // All stages have room for the largest rank of a LoRA matrix. A file has only a stage's own, and
  // no tensor where that is 0. The rest is zero in both A and B, so its gradients are zero too.
  Shape stored_shape(int64_t stage, const Weight& weight) const;
  // Of the module that the weight belongs to. The table has LoRA.
  Lora::Size lora_size(int64_t stage, const Weight& weight) const;

 private:
  std::string name_in_model(int64_t stage, const Weight& weight) const;

  std::vector<std::string> stages_;
  bool trains_model_;
  AxisPlace share_;
  std::optional<Lora> lora_;
  std::vector<Weight> weights_;
  int64_t trained_values_ = 0;
  int64_t frozen_values_ = 0;
};

}  // namespace longtune
