#include "model/blocks/attention_gates.h"

namespace longtune {

AttentionGates::AttentionGates(int64_t width, int64_t head_dim)
    : gates_{.name = "gates", .width = width, .kept_by = Keep::all},
      query_columns_{.columns = {0, 2 * width}, .runs = width / head_dim, .part = {0, head_dim}},
      gate_columns_(query_columns_) {
  gate_columns_.part = {head_dim, 2 * head_dim};
}

void AttentionGates::project_in(const LayerTile& tile, const Linear& to_heads, Tensor heads,
                                Tensor x) const {
  Kernels& kernels = tile.kernels();
  Scratch scratch = tile.scratch();
  const Tensor all = scratch.take("attention.with_gates", to_heads.outputs());
  to_heads.forward(tile, all, x);
  query_columns_.take(kernels, queries_in(heads), all);
  gate_columns_.take(kernels, Lease{tile.write(gates_)}, all);
  kernels.convert(after_queries(heads), after_gates(all));
}

void AttentionGates::project_in_backward(const LayerTile& tile, const Linear& to_heads, Tensor d_x,
                                         Tensor d_heads, Tensor x) const {
  Kernels& kernels = tile.kernels();
  Scratch scratch = tile.scratch();
  const Tensor d_all = scratch.take("attention.d_with_gates", to_heads.outputs());
  query_columns_.put(kernels, d_all, queries_in(d_heads));
  gate_columns_.put(kernels, d_all, Lease{tile.read(gates_)});
  kernels.convert(after_gates(d_all), after_queries(d_heads));
  to_heads.backward(tile, d_x, d_all, x);
}

void AttentionGates::project_out(const LayerTile& tile, const Linear& output, Tensor y,
                                 Tensor attended) const {
  Scratch scratch = tile.scratch();
  const Tensor gated = scratch.take("attention.gated", gates_.width);
  tile.kernels().sigmoid_gate(gated, attended, Lease{tile.read(gates_)});
  output.forward(tile, y, gated);
}

void AttentionGates::project_out_backward(const LayerTile& tile, const Linear& output,
                                          Tensor d_attended, Tensor d_y, Tensor attended) const {
  Kernels& kernels = tile.kernels();
  const Lease gates = tile.update(gates_);
  Scratch scratch = tile.scratch();
  const Tensor gated = scratch.take("attention.gated", gates_.width);
  if (output.learns()) kernels.sigmoid_gate(gated, attended, gates);
  output.backward(tile, d_attended, d_y, gated);
  const Tensor d_gates = gated;  // `gated` is free now, so it holds the gates' gradient.
  kernels.sigmoid_gate_backward(d_attended, d_gates, d_attended, attended, gates);
  kernels.convert(gates, d_gates);
}

}  // namespace longtune
