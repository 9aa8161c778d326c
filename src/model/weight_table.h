#pragma once

#include <string>
#include <vector>

#include "format/safetensors.h"

namespace longtune {

// Where a weight's first values come from.
enum class Origin { model, lora_down, lora_up };

struct Weight {
  std::string name;  // within its stage
  Shape shape;       // a matrix is [outputs, inputs]
  Origin origin = Origin::model;
  bool trained = false;
  int64_t offset = 0;  // among the stage's trained values, or among its frozen ones

  int64_t rows() const { return shape.size() == 2 ? shape.front() : 1; }
  int64_t columns() const { return shape.back(); }
  Span values() const { return {offset, offset + rows() * columns()}; }
  // Biases and norms do not.
  bool decays() const { return shape.size() == 2; }
};

// The weights of a series of alike stages, such as the layers. Each is declared once, here, and
// loading, LoRA, the optimizer and saving all read the same row.
class WeightTable {
 public:
  // `stages` are the prefixes of the stages' names in a model file.
  WeightTable(std::vector<std::string> stages, bool trains_model)
      : stages_(std::move(stages)), trains_model_(trains_model) {}

  Weight declare(std::string name, Shape shape, Origin origin = Origin::model);

  int64_t stages() const { return std::ssize(stages_); }
  const std::vector<Weight>& weights() const { return weights_; }
  // Of one stage, padding included.
  int64_t trained_values() const { return trained_values_; }
  int64_t frozen_values() const { return frozen_values_; }
  // As a model or an adapter file has it.
  std::string stored_name(int64_t stage, const Weight& weight) const;

 private:
  std::vector<std::string> stages_;
  bool trains_model_;
  std::vector<Weight> weights_;
  int64_t trained_values_ = 0;
  int64_t frozen_values_ = 0;
};

}  // namespace longtune
