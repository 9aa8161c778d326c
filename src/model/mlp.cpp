#include "model/mlp.h"

namespace longtune {
namespace {

Linear::Spec mlp_spec(const WeightTable& table, const ModelConfig& model, const char* name,
                      TensorSplit::Axis axis) {
  const bool widens = axis == TensorSplit::rows;
  return {name, widens ? model.intermediate : model.hidden,
          widens ? model.hidden : model.intermediate, model.bias.mlp,
          TensorSplit{axis, table.granule_for(model.intermediate)}};
}

}  // namespace

Mlp::Mlp(WeightTable& table, const ModelConfig& model, const std::optional<Lora>& lora)
    : norm_(table, "post_attention_layernorm.weight", model.hidden, model.norm_epsilon),
      gate_(table, mlp_spec(table, model, "mlp.gate_proj", TensorSplit::rows), lora),
      up_(table, mlp_spec(table, model, "mlp.up_proj", TensorSplit::rows), lora),
      down_(table, mlp_spec(table, model, "mlp.down_proj", TensorSplit::columns), lora) {}

void Mlp::project_up(const TileContext& context, Tensor gate_up, Tensor x, Tensor residual) const {
  Scratch scratch = context.scratch();
  const Tensor normed = scratch.take("mlp.normed", x.columns());
  norm_.add_and_forward(context, normed, x, residual);
  gate_.forward(context, gate_of(gate_up), normed);
  up_.forward(context, up_of(gate_up), normed);
}

void Mlp::narrow(const TileContext& context, Tensor y, Tensor gate_up, Tensor x) const {
  Scratch scratch = context.scratch();
  const Tensor gated = scratch.take("mlp.gated", width());
  context.kernels().swiglu(gated, gate_up);
  down_.forward(context, y, gated);
  context.kernels().add(y, x);
}

void Mlp::backward(const TileContext& context, Tensor gradient, Tensor gate_up, Tensor x) const {
  Scratch scratch = context.scratch();
  const Tensor gated = scratch.take("mlp.gated", width());
  const Tensor d_gated = scratch.take("mlp.d_gated", width());
  if (down_.learns()) context.kernels().swiglu(gated, gate_up);
  down_.backward(context, d_gated, gradient, gated);

  const Tensor d_gate_up = scratch.take("mlp.d_gate_up", 2 * width());
  context.kernels().swiglu_backward(d_gate_up, d_gated, gate_up);

  const Tensor normed = scratch.take("mlp.normed", x.columns());
  const Tensor d_normed = scratch.take("mlp.d_normed", x.columns());
  if (gate_.learns() || up_.learns()) norm_.forward(context, normed, x);
  gate_.backward(context, d_normed, gate_of(d_gate_up), normed);
  up_.backward(context, d_normed, up_of(d_gate_up), normed, Write::add);
  context.sum_shares(d_normed);
  norm_.backward(context, gradient, d_normed, x, Write::add);
}

}  // namespace longtune
