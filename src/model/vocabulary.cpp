#include "model/vocabulary.h"

namespace longtune {

Embedding::Embedding(WeightTable& table, const ModelConfig& model)
    : matrix_(table.declare({.name = "weight",
                             .shape = {model.vocabulary, model.hidden},
                             .split = {TensorSplit::rows, table.granule_for(model.vocabulary)}})),
      tensor_ranks_(table.tensor_rank().count),
      scale_(model.embedding_scale) {}

Span Embedding::ids_of(int64_t rank) const {
  return Span{0, matrix_.shape.front()}.share(rank, tensor_ranks_, matrix_.split.granule);
}

void Embedding::forward(const TileContext& context, Tensor x) const {
  Kernels& kernels = context.kernels();
  const Tensor matrix = context.weights.value(matrix_);
  if (tensor_ranks_ == 1) {
    kernels.gather_rows(x, matrix, context.tokens.ids());
  } else {
    // Each rank looks up the tokens that it has, and leaves zeros for the rest.
    Scratch scratch = context.scratch();
    const Tensor found = scratch.take("embedding.found", x.columns());
    kernels.gather_rows(found, matrix, context.tokens.ids());
    kernels.fill(x, 0);
    kernels.scatter_add_rows(x, found, context.tokens.own_rows(), TokenTable::skipped);
    context.all_reduce(x);
  }
  if (scale_ != 1) kernels.scale(x, x, scale_);
}

void Embedding::backward(const TileContext& context, Tensor d_x) const {
  Kernels& kernels = context.kernels();
  const auto scaled = [&](Tensor d_rows) { kernels.scale(d_rows, d_x, scale_); };
  const Temporary d_rows =
      scale_ == 1 ? Temporary{d_x} : Temporary{context, "embedding.d_rows", d_x.columns(), scaled};
  kernels.scatter_add_rows(context.weights.gradient(matrix_), d_rows, context.tokens.learned_ids(),
                           TokenTable::skipped);
}

void Head::forward(const TileContext& context, Tensor logits, Tensor x) const {
  context.kernels().gemm(logits, x, transposed(context.weights.value(matrix_)), Write::assign,
                         scale_);
}

void Head::backward(const TileContext& context, Tensor d_x, Tensor d_logits, Tensor x) const {
  Kernels& kernels = context.kernels();
  kernels.gemm(d_x, d_logits, context.weights.value(matrix_), Write::assign, scale_);
  if (matrix_.trained)
    kernels.gemm(context.weights.gradient(matrix_), transposed(d_logits), x, Write::add, scale_);
  context.all_reduce(d_x);
}

}  // namespace longtune
