#include "model/vocabulary.h"

namespace longtune {

VocabularyMatrix::VocabularyMatrix(WeightTable& table, const ModelConfig& model,
                                   std::span<const int32_t> tokens)
    : matrix(table.declare({.name = "weight",
                            .shape = {model.vocabulary, model.hidden},
                            .split = {TensorSplit::rows, table.granule_for(model.vocabulary)}})) {
  if (tokens.empty()) return;
  token_rows = table.declare({.name = std::string{trained_rows_name},
                              .shape = {std::ssize(tokens) + 1, model.hidden},
                              .origin = Origin::token_rows});
  for (const int32_t token : tokens) row_of_token.emplace(token, row_of_token.size());
}

double as_activation(const TileContext& context, double factor) {
  float rounded = 0;  // It has room for either type.
  const Tensor narrow = Tensor::on_host(&rounded, context.pass.precision.narrow, 1, 1);
  const Tensor exact = Tensor::on_host(&factor, DType::float64, 1, 1);
  convert_on_host(narrow, exact);
  convert_on_host(exact, narrow);
  return factor;
}

Embedding::Embedding(VocabularyMatrix weights, int64_t tensor_ranks, const ModelConfig& model)
    : weights_(std::move(weights)),
      tensor_ranks_(tensor_ranks),
      padding_token_(model.padding_token),
      scale_(model.embedding_scale),
      rounds_scale_(model.rounds_embedding_scale) {}

Span Embedding::ids_of(int64_t rank) const {
  return Span{0, matrix().shape.front()}.share(rank, tensor_ranks_, matrix().split.granule);
}

void Embedding::forward(const TileContext& context, Tensor x) const {
  Kernels& kernels = context.kernels();
  const Tensor values = context.weights.value(matrix());
  if (tensor_ranks_ == 1 && !weights_.has_token_rows()) {
    kernels.gather_rows(x, values, context.tokens.ids());
  } else {
    // Each rank looks up the tokens that it has, and leaves zeros for the rest.
    Scratch scratch = context.scratch();
    const Tensor found = scratch.take("embedding.found", x.columns());
    kernels.gather_rows(found, values, context.tokens.ids());
    if (weights_.has_token_rows()) {
      kernels.gather_rows(x, context.weights.value(weights_.token_rows),
                          context.tokens.learned_ids());
    } else {
      kernels.fill(x, 0);
    }
    kernels.scatter_add_rows(x, found, context.tokens.own_rows(), TokenTable::skipped);
    context.all_reduce(x);
  }
  if (scale_ != 1) kernels.scale(x, x, scale(context));
}

void Embedding::backward(const TileContext& context, Tensor d_x) const {
  Kernels& kernels = context.kernels();
  const auto scaled = [&](Tensor d_rows) { kernels.scale(d_rows, d_x, scale(context)); };
  const Temporary d_rows =
      scale_ == 1 ? Temporary{d_x} : Temporary{context, "embedding.d_rows", d_x.columns(), scaled};
  if (weights_.has_token_rows()) return add_to_token_rows(context, d_rows);
  kernels.scatter_add_rows(context.weights.gradient(matrix()), d_rows, context.tokens.learned_ids(),
                           TokenTable::skipped);
}

// Neither the padding token nor the row of zeros may get a gradient, and the kernel skips only one.
void Embedding::add_to_token_rows(const TileContext& context, Tensor d_x) const {
  const Tensor gradient = context.weights.gradient(weights_.token_rows);
  const auto zeros = static_cast<int32_t>(weights_.row_of_token.size());
  const auto padding = weights_.row_of_token.find(padding_token_);
  const int32_t skipped = padding == weights_.row_of_token.end() ? zeros : padding->second;
  context.kernels().scatter_add_rows(gradient, d_x, context.tokens.learned_ids(), skipped);
  if (skipped != zeros) context.kernels().fill(gradient.slice({zeros, zeros + 1}), 0);
}

// The few words that make a vocabulary odd have matmuls of their own. They come first.
Head::Head(VocabularyMatrix weights, const ModelConfig& model)
    : weights_(std::move(weights)), scale_(model.logit_scale), cap_(model.logit_cap) {
  const int64_t aligned = outputs() / aligned_words * aligned_words;
  add_parts({aligned, outputs()});
  add_parts({0, aligned});
}

void Head::add_parts(Span words) {
  int64_t done = words.begin;
  const auto add_frozen_up_to = [&](int64_t word) {
    if (done < word) parts_.push_back({.words = {done, word}});
    done = word;
  };
  for (const auto& [token, row] : weights_.row_of_token) {
    const int64_t word = token - weights_.matrix.own_rows.begin;
    if (!words.holds({word, word + 1})) continue;
    if (word >= done) {
      add_frozen_up_to(word / aligned_words * aligned_words);
      parts_.push_back({.words = {done, std::min(done + patch_words, words.end)}});
      done = parts_.back().words.end;
    }
    std::vector<Run>& runs = parts_.back().runs;
    const int64_t at = word - parts_.back().words.begin;
    if (runs.empty() || runs.back().words.end != at || runs.back().rows.end != row)
      runs.push_back({.words = {at, at}, .rows = {row, row}});
    ++runs.back().words.end;
    ++runs.back().rows.end;
  }
  add_frozen_up_to(words.end);
}

// A rank without trained rows takes the room too, since one plan serves all ranks.
Scratch Head::scratch_for_patches(const TileContext& context) const {
  const int64_t rows = weights_.has_token_rows() ? patch_words : 0;
  return {context.pass, rows, rows};
}

Tensor Head::matrix_of(const Part& part, const TileContext& context, Tensor patch) const {
  const Tensor own = context.weights.value(weights_.matrix).slice(part.words);
  if (part.runs.empty()) return own;
  const Tensor trained = context.weights.value(weights_.token_rows);
  context.kernels().convert(patch.first(own.rows()), own);
  for (const Run& run : part.runs)
    context.kernels().convert(patch.slice(run.words), trained.slice(run.rows));
  return patch.first(own.rows());
}

void Head::forward(const TileContext& context, Tensor logits, Tensor x) const {
  Scratch patches = scratch_for_patches(context);
  const Tensor patch = patches.take("head.patch", x.columns());
  for (const Part& part : parts_) {
    context.kernels().gemm(logits.slice_columns(part.words), x,
                           transposed(matrix_of(part, context, patch)), Write::assign,
                           scale(context));
  }
  if (cap_ != 0) context.kernels().soft_cap(logits, cap(context.pass));
}

void Head::backward(const TileContext& context, Tensor d_x, Tensor d_logits, Tensor x) const {
  Kernels& kernels = context.kernels();
  Scratch patches = scratch_for_patches(context);
  const Tensor patch = patches.take("head.patch", x.columns());
  const Tensor d_patch = patches.take_wide("head.d_patch", x.columns());
  // Trained rows can make many parts, whose sum is then rounded only once.
  Scratch scratch = context.scratch();
  const Tensor sum = weights_.has_token_rows() ? scratch.take_wide("head.d_x", x.columns()) : d_x;
  for (const Part& part : parts_) {
    const Tensor d_words = d_logits.slice_columns(part.words);
    kernels.gemm(sum, d_words, matrix_of(part, context, patch),
                 &part == &parts_.front() ? Write::assign : Write::add, scale(context));
    if (weights_.matrix.trained) {
      kernels.gemm(context.weights.gradient(weights_.matrix).slice(part.words), transposed(d_words),
                   x, Write::add, scale(context));
    }
    if (part.runs.empty()) continue;
    kernels.gemm(d_patch.first(part.words.size()), transposed(d_words), x, Write::assign,
                 scale(context));
    const Tensor d_trained = context.weights.gradient(weights_.token_rows);
    for (const Run& run : part.runs)
      kernels.add(d_trained.slice(run.rows), d_patch.slice(run.words));
  }
  if (weights_.has_token_rows()) kernels.convert(d_x, sum);
  context.all_reduce(d_x);
}

}  // namespace longtune
