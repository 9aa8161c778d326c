#include "model/mlp.h"

namespace longtune {
namespace {

Linear::Spec mlp_spec(const WeightTable& table, const ModelConfig& model, const char* name,
                      Split::Axis axis) {
  const bool widens = axis == Split::rows;
  return {name, widens ? model.intermediate : model.hidden,
          widens ? model.hidden : model.intermediate, model.bias.mlp,
          Split{axis, table.granule_for(model.intermediate)}};
}

}  // namespace

Mlp::Mlp(WeightTable& table, const ModelConfig& model, const std::optional<Lora>& lora)
    : norm_(table, "post_attention_layernorm.weight", model.hidden, model.norm_epsilon),
      gate_(table, mlp_spec(table, model, "mlp.gate_proj", Split::rows), lora),
      up_(table, mlp_spec(table, model, "mlp.up_proj", Split::rows), lora),
      down_(table, mlp_spec(table, model, "mlp.down_proj", Split::columns), lora) {}

void Mlp::widen(const Work& work, Tensor gate_up, Tensor x, Tensor residual) const {
  Scratch scratch = work.scratch();
  const Tensor normed = scratch.take("mlp.normed", x.columns());
  norm_.add_and_forward(work, normed, x, residual);
  gate_.forward(work, gate_of(gate_up), normed);
  up_.forward(work, up_of(gate_up), normed);
}

void Mlp::narrow(const Work& work, Tensor y, Tensor gate_up, Tensor x) const {
  Scratch scratch = work.scratch();
  const Tensor gated = scratch.take("mlp.gated", width());
  work.kernels().swiglu(gated, gate_up);
  down_.forward(work, y, gated);
  work.kernels().add(y, x);
}

void Mlp::backward(const Work& work, Tensor gradient, Tensor gate_up, Tensor x) const {
  Scratch scratch = work.scratch();
  const Tensor gated = scratch.take("mlp.gated", width());
  const Tensor d_gated = scratch.take("mlp.d_gated", width());
  if (down_.learns()) work.kernels().swiglu(gated, gate_up);
  down_.backward(work, d_gated, gradient, gated);

  const Tensor d_gate_up = scratch.take("mlp.d_gate_up", 2 * width());
  work.kernels().swiglu_backward(d_gate_up, d_gated, gate_up);

  const Tensor normed = scratch.take("mlp.normed", x.columns());
  const Tensor d_normed = scratch.take("mlp.d_normed", x.columns());
  if (gate_.learns() || up_.learns()) norm_.forward(work, normed, x);
  gate_.backward(work, d_normed, gate_of(d_gate_up), normed);
  up_.backward(work, d_normed, up_of(d_gate_up), normed, Write::add);
  work.sum_shares(d_normed);
  norm_.backward(work, gradient, d_normed, x, Write::add);
}

}  // namespace longtune
