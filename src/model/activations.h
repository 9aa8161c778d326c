#pragma once

#include <map>

#include "core/layout.h"
#include "parallel/tiles.h"

namespace longtune {

// A matrix with a row for each token or tile, as a block declares it. Layers that use the same name
// share its memory, even if their widths differ.
struct Activation {
  // How long it lives if it is not kept for the backward pass.
  // One that lasts for the whole pass carries something from a part of the model to a later one.
  enum class Lifetime { tile, layer, pass };
  // The most tokens of it that are in use at once.
  enum class Piece { tile, query_group, key_chunk };

  std::string_view name;
  int64_t width = 0;  // One that has none is not used.
  // Layouts that keep at least this much keep it. Without a value, none does.
  std::optional<Keep> kept_by = {};
  Lifetime lifetime = Lifetime::layer;
  Piece piece = Piece::tile;
  Tiled::Rows rows = Tiled::Rows::tokens;
  bool is_wide = false;          // float32, whatever the type of the other activations
  bool is_for_backward = false;  // It takes no memory if there is no backward pass.
  bool is_for_ring = false;      // It takes no memory without context parallelism.
  // For one that lasts the pass: the layers of the whole model, if each has its own matrix.
  std::optional<int64_t> copies = {};
};

// The memory for everything that grows with the length of a packed sequence. The layout decides
// what is kept, and the backward pass recomputes the rest (gradient checkpointing).
class Activations {
 public:
  struct Room {
    Device& device;
    const Layout& layout;
    const Precision& precision;
  };

  struct Declared {
    int64_t hidden;
    std::vector<std::span<const Activation>> by_layers;  // a list for each of the rank's layers
    int64_t first_layer;                                 // in the whole model
    std::span<const Activation> outside_layers;          // with all that last the pass
  };

  Activations(const Room& room, const Declared& declared);

  bool keeps(const Activation& activation) const { return keeps(layout_, activation); }
  Tiled of(const Activation& activation, int64_t layer);
  // For one with `copies`. Here the layer counts in the whole model.
  Tiled copy_of(const Activation& activation, int64_t layer);
  // The matrices that last the pass: those that the forward pass writes, or their gradients.
  std::vector<Tiled> lasting(Direction direction);

  // A layer's input. That of the layer after the last is the stream. Without a backward pass no
  // input is kept, and each layer's output replaces its input in the stream.
  Tiled input_of(int64_t layer);
  // The last layer's output, until the loss turns it into the gradient of the residual stream.
  Tiled stream() { return of(stream_, 0); }

 private:
  // One name's memory. The store has one column, so that each layer can have its own width.
  struct Memory {
    Activation widest;
    int64_t piece_values = 0;
    std::vector<int64_t> widths;         // in each layer; 0 where it is not declared
    std::vector<int64_t> widths_before;  // the sum over the earlier layers
    std::optional<Store> store;
  };

  static bool keeps(const Layout& layout, const Activation& activation) {
    return activation.kept_by && layout.keep <= *activation.kept_by;
  }
  int64_t rows_in(const Activation& activation) const;
  void declare(const Activation& activation, int64_t layer);
  Store::Spec store_spec(const Memory& memory, const Precision& precision) const;

  Layout layout_;
  int64_t layers_;
  int64_t first_layer_;
  Activation input_;
  Activation stream_;
  std::map<std::string_view, Memory> memories_;
};

}  // namespace longtune
