#pragma once

#include "format/model_config.h"
#include "model/tile_context.h"

// The two ends of a model. Each has a matrix [vocabulary, hidden], of which a tensor-parallel rank
// has some rows.
namespace longtune {

// The weights of one end. An adapter may train the rows of some tokens, which then take the place
// of the frozen matrix's own. Every tensor-parallel rank stores all of those rows, and uses the
// ones in its part of the vocabulary.
struct VocabularyMatrix {
  VocabularyMatrix(WeightTable& table, const ModelConfig& model, std::span<const int32_t> tokens);

  bool has_token_rows() const { return !row_of_token.empty(); }
  bool learns() const { return matrix.trained || has_token_rows(); }

  Weight matrix;
  Weight token_rows;  // One more row of zeros follows them, which all other tokens look up.
  std::map<int32_t, int32_t> row_of_token;
};

// A factor, rounded to the type of the activations. Gemma was trained with its embeddings' factors
// rounded so: in bfloat16, sqrt(3072) is 55.5.
double as_activation(const TileContext& context, double factor);

// x = scale * matrix[id]
class Embedding {
 public:
  Embedding(VocabularyMatrix weights, int64_t tensor_ranks, const ModelConfig& model);

  const VocabularyMatrix& weights() const { return weights_; }
  const Weight& matrix() const { return weights_.matrix; }
  // The token ids that a tensor-parallel rank has, here and in the head.
  Span ids_of(int64_t rank) const;

  void forward(const TileContext& context, Tensor x) const;
  void backward(const TileContext& context, Tensor d_x) const;

 private:
  double scale(const TileContext& context) const {
    return rounds_scale_ ? as_activation(context, scale_) : scale_;
  }
  void add_to_token_rows(const TileContext& context, Tensor d_x) const;

  VocabularyMatrix weights_;
  int64_t tensor_ranks_;
  int32_t padding_token_;
  double scale_;
  bool rounds_scale_;
};

// logits = soft_cap(scale * x matrix^T) / temperature, for this tensor-parallel rank's token ids.
class Head {
 public:
  // With tied weights, the head's stage is the embedding's.
  Head(VocabularyMatrix weights, const ModelConfig& model);

  bool learns() const { return weights_.learns(); }
  int64_t outputs() const { return weights_.matrix.rows(); }
  // The stride that logits and their gradient should have.
  static int64_t stride_for(int64_t columns) { return round_up(columns, aligned_words); }

  // Dividing capped logits is the same as dividing the scale and the cap.
  double cap(const Pass& pass) const { return cap_ / pass.temperature; }

  void forward(const TileContext& context, Tensor logits, Tensor x) const;
  // `d_logits` is the gradient of the logits before their cap.
  void backward(const TileContext& context, Tensor d_x, Tensor d_logits, Tensor x) const;

 private:
  // cuBLAS's fastest kernels need rows whose length and stride are multiples of 16 bytes.
  static constexpr int64_t aligned_words = 8;

  // Trained rows are written into a copy of their neighbourhood, of at most this many words.
  static constexpr int64_t patch_words = 128;

  // Consecutive words whose trained rows are consecutive too.
  struct Run {
    Span words;  // within their part
    Span rows;
  };
  // The words of one matmul.
  struct Part {
    Span words;
    std::vector<Run> runs = {};
  };

  double scale(const TileContext& context) const { return scale_ / context.pass.temperature; }
  void add_parts(Span words);
  Scratch scratch_for_patches(const TileContext& context) const;
  Tensor matrix_of(const Part& part, const TileContext& context, Tensor patch) const;

  VocabularyMatrix weights_;
  std::vector<Part> parts_;
  double scale_;
  double cap_;
};

}  // namespace longtune
