#pragma once

#include "model/architecture.h"

namespace longtune {

// How long a value of a layer lives.
enum class Lifetime {
  tile,   // until the next tile
  layer,  // until the next layer: the working set
  kept,   // until its layer's backward
};

// A value that a layer has for each token.
class Activation {
 public:
  struct Room {
    Device& device;
    const Layout& layout;
    int64_t layers;
  };

  struct Spec {
    std::string_view name;
    Lifetime lifetime;
    DType dtype;
    int64_t width;
    int64_t piece_tokens = 0;  // the most that are used at once, if that is more than a tile
  };

  Activation(Room room, const Spec& spec);

  bool kept() const { return lifetime_ == Lifetime::kept; }
  bool empty() const { return store_.empty(); }
  Tiled of(int64_t layer);

 private:
  Lifetime lifetime_;
  int64_t held_tokens_;
  Store store_;
};

// Everything that grows with the length of a row. What a layout keeps is decided here, and backward
// computes again whatever is not kept.
struct Activations {
  Activations(Activation::Room room, const Architecture& model, const Precision& precision);

  // Without a backward, each layer's output replaces its input in the stream.
  Tiled input_of(int64_t layer) { return (input.empty() ? stream : input).of(layer); }

  Activation input;
  Activation before_norm;
  Activation queries;
  Activation keys_values;
  Activation attended;
  Activation log_sum_exp;
  Activation middle;  // the residual stream between attention and the MLP
  Activation gate_up;

  // The last layer's output, until the loss turns it into the residual stream's gradient.
  Activation stream;
  // The gradient of attention's output, until attention turns it into that of its queries.
  Activation d_attention;
  Activation d_keys_values;
};

}  // namespace longtune
