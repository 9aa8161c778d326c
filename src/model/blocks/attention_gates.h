#pragma once

#include "model/blocks/interleaved.h"
#include "model/linear.h"

namespace longtune {

// Attention's two projections in a layer whose q_proj also gives a gate for each output. The rest
// of attention never sees the gates.
class AttentionGates {
 public:
  // The width is that of a tensor-parallel rank's queries.
  AttentionGates(int64_t width, int64_t head_dim);

  const Activation& activation() const { return gates_; }

  // `heads` is (queries | keys | values).
  void project_in(const LayerTile& tile, const Linear& to_heads, Tensor heads, Tensor x) const;
  void project_in_backward(const LayerTile& tile, const Linear& to_heads, Tensor d_x,
                           Tensor d_heads, Tensor x) const;

  // y = output(attended * sigmoid(gates))
  void project_out(const LayerTile& tile, const Linear& output, Tensor y, Tensor attended) const;
  void project_out_backward(const LayerTile& tile, const Linear& output, Tensor d_attended,
                            Tensor d_y, Tensor attended) const;

 private:
  Tensor queries_in(Tensor heads) const { return heads.slice_columns({0, gates_.width}); }
  // Of `heads`, and of the projection's output.
  Tensor after_queries(Tensor heads) const {
    return heads.slice_columns({gates_.width, heads.columns()});
  }
  Tensor after_gates(Tensor all) const { return after_queries(after_queries(all)); }

  Activation gates_;  // until `project_out_backward` turns them into their gradient
  Interleaved query_columns_;
  Interleaved gate_columns_;
};

}  // namespace longtune
