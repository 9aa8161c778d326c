#pragma once

#include <functional>
#include <memory>

#include "core/quantized.h"
#include "model/weight_table.h"

namespace longtune {

// Says how the frozen weight with this name in the model is quantized. No value leaves it as plain
// values.
using QuantizationRule = std::function<std::optional<Quantization>(const std::string& name)>;

// A part of the model whose weights come to the device together: the embedding, one layer, the
// final norm or the head. Equal layers share their table, and differ in what is said here.
class ModelStage {
 public:
  // `name` is the start of its weights' names, such as "model.layers.3".
  ModelStage(std::string name, std::shared_ptr<const WeightTable> table,
             const QuantizationRule& quantization);

  std::string_view name() const { return name_; }
  const WeightTable& table() const { return *table_; }
  const std::vector<Weight>& weights() const { return table_->weights(); }
  // Whether the two do the same work, in the same memory.
  bool is_like(const ModelStage& other) const {
    return table_ == other.table_ && quantizations_ == other.quantizations_;
  }

  const std::optional<Quantization>& quantization_of(const Weight& weight) const {
    return quantizations_[weight.index];
  }
  // Whether the weight or another of its stack is quantized. Kernels need a stack in one piece, so
  // all of such a stack is unpacked together.
  bool is_unpacked(const Weight& weight) const { return unpacked_stacks_.contains(weight.stack); }
  bool has_quantized_weights() const { return !unpacked_stacks_.empty(); }
  // alpha / r of the module whose LoRA matrix A this is, or 0 if it is not adapted in this stage.
  double lora_scale(const Weight& down) const { return lora_scales_[down.index]; }

  std::string name_in_model(const Weight& weight) const;
  // As a model or an adapter file has it.
  std::string stored_name(const Weight& weight) const;
  // Every layer has room for the largest rank that a module's LoRA has in any layer. A file holds
  // only the layer's own rank, and no tensor if that is 0. The spare room is zero in both A and B,
  // so its gradients are zero too.
  Shape stored_shape(const Weight& weight) const;

 private:
  Lora::Size lora_size(const Weight& weight) const;

  std::string name_;
  std::shared_ptr<const WeightTable> table_;
  std::vector<std::optional<Quantization>> quantizations_;  // for each weight, as is the next
  std::vector<double> lora_scales_;
  std::set<size_t> unpacked_stacks_;
};

}  // namespace longtune
