#include "model/self_attention.h"

namespace longtune {
namespace {

// A key head and the query heads that read it stay in one share.
int64_t queries_a_key_head(const ModelConfig& model) {
  return model.query_width() / model.key_heads;
}

Linear::Spec heads_spec(const ModelConfig& model, const char* name, int64_t width_a_key_head) {
  return {name, model.key_heads * width_a_key_head, model.hidden, model.bias.query_key_value,
          TensorSplit{TensorSplit::rows, width_a_key_head}};
}

}  // namespace

SelfAttention::SelfAttention(WeightTable& table, const ModelConfig& model,
                             const std::optional<Lora>& lora)
    : norm_(table, "input_layernorm.weight", model.hidden, model.norm_epsilon),
      query_(table, heads_spec(model, "self_attn.q_proj", queries_a_key_head(model)), lora),
      key_(table, heads_spec(model, "self_attn.k_proj", model.head_dim), lora),
      value_(table, heads_spec(model, "self_attn.v_proj", model.head_dim), lora),
      output_(table,
              {"self_attn.o_proj", model.hidden, model.query_width(), model.bias.output,
               TensorSplit{TensorSplit::columns, queries_a_key_head(model)}},
              lora) {
  if (!model.head_norms) return;
  const auto head_norm = [&](const char* name) {
    return Norm{table, name, model.head_dim, model.norm_epsilon, Norm::Over::heads};
  };
  head_norms_ =
      HeadNorms{head_norm("self_attn.q_norm.weight"), head_norm("self_attn.k_norm.weight")};
}

void SelfAttention::project(const TileContext& context, Heads heads, Tensor before_norm, Tensor x,
                            Tensor rotary) const {
  Scratch scratch = context.scratch();
  const Tensor normed = scratch.take("attention.normed", x.columns());
  const Tensor queries = heads.queries;
  const Tensor keys = front(heads.keys_values);
  norm_.forward(context, normed, x);
  query_.forward(context, head_norms_ ? front(before_norm) : queries, normed);
  key_.forward(context, head_norms_ ? back(before_norm) : keys, normed);
  value_.forward(context, back(heads.keys_values), normed);
  if (head_norms_) {
    head_norms_->query.forward_and_rotate(context, queries, front(before_norm), rotary);
    head_norms_->key.forward_and_rotate(context, keys, back(before_norm), rotary);
  } else {
    context.kernels().rotate(queries, queries, rotary, Direction::forward);
    context.kernels().rotate(keys, keys, rotary, Direction::forward);
  }
}

void SelfAttention::project_backward(const TileContext& context, Tensor d_x, Heads d_heads,
                                     Tensor before_norm, Tensor x, Tensor rotary) const {
  Scratch scratch = context.scratch();
  const Tensor d_queries = scratch.take("attention.d_queries", query_.outputs());
  const Tensor d_keys = scratch.take("attention.d_keys", key_.outputs());
  const Tensor d_values = scratch.take("attention.d_values", value_.outputs());
  context.kernels().rotate(d_queries, d_heads.queries, rotary, Direction::backward);
  context.kernels().rotate(d_keys, front(d_heads.keys_values), rotary, Direction::backward);
  context.kernels().convert(d_values, back(d_heads.keys_values));
  if (head_norms_) {
    head_norms_->query.backward(context, d_queries, d_queries, front(before_norm), Write::assign);
    head_norms_->key.backward(context, d_keys, d_keys, back(before_norm), Write::assign);
  }

  const Tensor normed = scratch.take("attention.normed", x.columns());
  const Tensor d_normed = scratch.take("attention.d_normed", x.columns());
  norm_.forward(context, normed, x);
  query_.backward(context, d_normed, d_queries, normed);
  key_.backward(context, d_normed, d_keys, normed, Write::add);
  value_.backward(context, d_normed, d_values, normed, Write::add);
  context.sum_shares(d_normed);
  norm_.backward(context, d_x, d_normed, x, Write::add);
}

}  // namespace longtune
