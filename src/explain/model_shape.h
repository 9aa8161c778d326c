#pragma once

#include <span>
#include <string_view>

#include "format/json.h"

namespace longtune::logs {

// The dimensions that determine the sizes of a model's tensors, for a model of any family.
struct ModelShape {
  int64_t vocabulary = 0;
  int64_t hidden = 0;
  int64_t intermediate = 0;
  int64_t layers = 0;
  int64_t heads = 0;
  int64_t key_heads = 0;
  int64_t head_dim = 0;
  bool tied = false;
  int64_t mlp_matrices = 3;
  int64_t experts = 0;        // in each layer. `intermediate` is then the width of one.
  int64_t shared_width = 0;   // of an MLP beside them
  bool has_gates = false;     // q_proj is twice as large.
  int64_t linear_layers = 0;  // of `layers`, those that have a delta rule in place of attention
  int64_t linear_rows = 0;    // of all such a rule's matrices, each with `hidden` columns

  // These leave out biases, which are too small to affect a printed size.
  double layer_parameters() const;  // with attention
  double parameters() const;
};

ModelShape read_shape(const Fields& file);

// A well-known model, whose shape needs no download.
struct PublicModel {
  std::string_view name;  // on the hub, without an ending such as -Instruct
  std::string_view model_type;
  ModelShape shape;

  // Enough of a config.json for a plan.
  Json config() const;
};

std::span<const PublicModel> public_models();

// Returns the public model of which a hub name or path seems to be a copy or a fine-tune, or null.
const PublicModel* public_model_like(std::string_view name);

}  // namespace longtune::logs
