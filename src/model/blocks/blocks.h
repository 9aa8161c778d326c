#pragma once

#include "format/layer_spec.h"
#include "model/layer_pass.h"

// The two kinds of block that a layer is made of. A block declares its weights when it is made, and
// holds no values. It knows nothing of the norms and the residual stream around it.
namespace longtune {

// The most tensor-parallel ranks that something can be split over.
struct TensorParallelLimit {
  int64_t ranks;
  std::string_view cause;  // for messages, such as "the MLP's width"
};

// What generation caches for a mixer.
struct CacheSpec {
  int64_t width = 0;   // the values for each token
  Window window = {};  // how many of the last tokens are ever read
  // Layers that give the same name use one cache.
  std::optional<std::string_view> shared_name = {};
  int64_t state_values = 0;  // wide ones for each sequence, whatever its length
};

// y = project_out(mix(project_in(x))). Only `mix` carries information between tokens. The other
// two work a tile at a time.
class Mixer {
 public:
  virtual ~Mixer() = default;

  virtual std::vector<Activation> activations() const = 0;
  // Two of those: one that `project_in` writes, and the result of `mix`. If the layout does not
  // keep one, the backward pass repeats that step.
  virtual const Activation& projected() const = 0;
  virtual const Activation& mixed() const = 0;
  virtual CacheSpec cache() const = 0;
  virtual TensorParallelLimit tensor_parallel_limit() const = 0;
  // Roughly, for one token of a sample of this length, on all tensor-parallel ranks together.
  virtual int64_t multiply_adds(int64_t length) const = 0;

  virtual void project_in(const LayerTile& tile, const Temporary& x) const = 0;
  // Over the packed sequence, or in generation over the cache.
  void mix(const LayerPass& layer) const {
    if (layer.decoding) return decode(layer, *layer.decoding);
    mix_sequence(layer);
  }
  virtual void project_out(const LayerTile& tile, Tensor y, const Lease& mixed) const = 0;

  // The gradients between these three are among the mixer's own activations.
  virtual void project_out_backward(const LayerTile& tile, const Temporary& d_y,
                                    Tensor mixed) const = 0;
  virtual void mix_backward(const LayerPass& layer) const = 0;
  // d_x is empty if nothing needs it.
  virtual void project_in_backward(const LayerTile& tile, Tensor d_x, const Temporary& x) const = 0;

 private:
  virtual void mix_sequence(const LayerPass& layer) const = 0;
  virtual void decode(const LayerPass& layer, const Decoding& decoding) const = 0;
};

// y = project_down(project_up(x)), for each token alone. It has two halves because the backward
// pass needs only the result of the first.
class FeedForward {
 public:
  virtual ~FeedForward() = default;

  virtual std::vector<Activation> activations() const = 0;
  // One of those: the result of `project_up`.
  virtual const Activation& inner() const = 0;
  virtual TensorParallelLimit tensor_parallel_limit() const = 0;
  // For one token, on all tensor-parallel ranks together.
  virtual int64_t multiply_adds() const = 0;

  virtual void project_up(const LayerTile& tile, Tensor inner, const Temporary& x) const = 0;
  virtual void project_down(const LayerTile& tile, Tensor y, Tensor inner) const = 0;

  // If not, `backward` does not look at x, which saves recomputing it.
  virtual bool backward_needs_input() const = 0;
  virtual void backward(const LayerTile& tile, Tensor d_x, Tensor d_y, Tensor inner,
                        Tensor x) const = 0;
};

// What a block must know of the model around it.
struct BlockSetting {
  WeightTable& table;
  int64_t hidden;
  bool bidirectional;
  std::optional<PerLayerEmbeddingSpec> per_layer_embedding;
  int64_t layers;  // of the whole model
};

// "mlp" and "up_proj" give "mlp.up_proj".
inline std::string name_within(std::string_view module, std::string_view part) {
  return std::string{module}.append(".").append(part);
}

// One for each alternative of MixerSpec and FeedForwardSpec.
std::unique_ptr<Mixer> make_block(const AttentionSpec& spec, const BlockSetting& setting);
std::unique_ptr<Mixer> make_block(const DeltaNetSpec& spec, const BlockSetting& setting);
std::unique_ptr<FeedForward> make_block(const MlpSpec& spec, const BlockSetting& setting);
std::unique_ptr<FeedForward> make_block(const ExpertsSpec& spec, const BlockSetting& setting);
std::unique_ptr<FeedForward> make_block(const SharedExpertSpec& spec, const BlockSetting& setting);

// Those of attention's activations that last the whole pass, on one tensor-parallel rank.
std::vector<Activation> lasting_activations(const AttentionSpec& spec, AxisPlace tensor_rank);

}  // namespace longtune
