#pragma once

#include "model/blocks/blocks.h"
#include "model/norm.h"

// The two halves of a ResidualSpec: what is done to a block's input, and to its output.
namespace longtune {

// A norm, or nothing.
class BeforeBlock {
 public:
  BeforeBlock(WeightTable& table, const ResidualSpec& spec, int64_t hidden);

  void forward(const TileContext& context, Tensor y, Tensor x) const;
  Temporary operator()(const TileContext& context, const Lease& x) const;
  // The same after x += residual, which a GPU does in the same pass over memory.
  Temporary after_adding(const TileContext& context, Tensor x, const Lease& residual) const;
  // Adds to d_x.
  void backward(const TileContext& context, Tensor d_x, Tensor d_y, Tensor x) const;

 private:
  std::optional<Norm> norm_;
};

// A norm and then a constant factor, or either, or nothing.
class AfterBlock {
 public:
  // `output_name` is that of the block's output, which a norm's backward pass needs.
  AfterBlock(WeightTable& table, const ResidualSpec& spec, int64_t hidden,
             std::string_view output_name);

  // For its layer to declare. Without a norm it has no width.
  const Activation& block_output() const { return block_output_; }

  // y = after(the matrix that `block` writes)
  void operator()(const LayerTile& tile, Tensor y, const std::function<void(Tensor)>& block) const;
  // Gives the gradient of the block's output.
  Temporary backward(const LayerTile& tile, Tensor d_y) const;

 private:
  std::optional<Norm> norm_;
  double scale_;
  Activation block_output_;
};

// y = h + after(block(before(h))), for a block that works on each token alone.
class ResidualFeedForward {
 public:
  struct Names {
    std::string_view input;
    std::string_view block_output;
  };

  // `make` is called between the two norms, so that weights are declared in the order of their use.
  ResidualFeedForward(const BlockSetting& setting, const ResidualSpec& spec, Names names,
                      const std::function<std::unique_ptr<FeedForward>()>& make);

  const FeedForward& block() const { return *block_; }
  std::vector<Activation> activations() const;
  const Activation& input() const { return input_; }  // h
  const Activation& inner() const { return block_->inner(); }
  // Whether `backward` needs anything that only `project_down` writes.
  bool backward_needs_output() const { return after_.block_output().width > 0; }

  // h += residual first.
  void project_up(const LayerTile& tile, Tensor inner, Tensor h, const Lease& residual) const;
  void project_down(const LayerTile& tile, Tensor y, Tensor inner, Tensor h) const;
  // Both halves, for a stream that holds h on entry and y on return.
  void forward(const LayerTile& tile, Tensor stream) const;
  // `gradient` is that of y on entry, and that of h on return.
  void backward(const LayerTile& tile, Tensor gradient, Tensor inner, Tensor h) const;

 private:
  BeforeBlock before_;
  std::unique_ptr<FeedForward> block_;
  AfterBlock after_;
  Activation input_;
};

}  // namespace longtune
