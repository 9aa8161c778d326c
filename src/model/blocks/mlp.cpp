#include "model/blocks/blocks.h"
#include "model/linear.h"

namespace longtune {
namespace {

// y = down(activation(gate(x)) * up(x)). Tensor-parallel ranks split its width.
class Mlp final : public FeedForward {
 public:
  Mlp(const MlpSpec& spec, const BlockSetting& setting)
      : spec_(spec),
        hidden_(setting.hidden),
        gate_and_up_(setting.table, {.projections = {{spec.is_fused ? fused_name : "mlp.gate_proj",
                                                      spec.width, granule(setting)},
                                                     {spec.is_fused ? fused_name : "mlp.up_proj",
                                                      spec.width, granule(setting)}},
                                     .inputs = hidden_,
                                     .bias = spec.bias,
                                     .split = TensorSplit::rows,
                                     .low_rank_name = "gate_up.low_rank",
                                     .repeat = Linear::Repeat::tile_by_tile}),
        down_(setting.table, {.projections = {{"mlp.down_proj", hidden_, granule(setting)}},
                              .inputs = spec.width,
                              .bias = spec.bias,
                              .split = TensorSplit::columns,
                              .low_rank_name = "down.low_rank",
                              .repeat = Linear::Repeat::never}),
        gate_up_{.name = "gate_up",
                 .width = gate_and_up_.outputs(),
                 .kept_by = Keep::all,
                 .lifetime = Activation::Lifetime::tile} {}

  std::vector<Activation> activations() const override {
    return {gate_up_, gate_and_up_.low_rank(), down_.low_rank()};
  }
  const Activation& inner() const override { return gate_up_; }
  TensorParallelLimit tensor_parallel_limit() const override { return {spec_.width, "MLP width"}; }
  int64_t multiply_adds() const override { return 3 * hidden_ * spec_.width; }

  void project_up(const LayerTile& tile, Tensor gate_up, const Temporary& x) const override {
    gate_and_up_.forward(tile, gate_up, x);
  }

  void project_down(const LayerTile& tile, Tensor y, Tensor gate_up) const override {
    Scratch scratch = tile.scratch();
    const Tensor gated = scratch.take("mlp.gated", width());
    tile.kernels().gated_activation(gated, gate_up, spec_.activation);
    down_.forward(tile, y, gated);
  }

  bool backward_needs_input() const override { return gate_and_up_.learns(); }

  void backward(const LayerTile& tile, Tensor d_x, Tensor d_y, Tensor gate_up,
                Tensor x) const override {
    Scratch scratch = tile.scratch();
    const Tensor gated = scratch.take("mlp.gated", width());
    const Tensor d_gated = scratch.take("mlp.d_gated", width());
    if (down_.learns()) tile.kernels().gated_activation(gated, gate_up, spec_.activation);
    down_.backward(tile, d_gated, d_y, gated);

    const Tensor d_gate_up = scratch.take("mlp.d_gate_up", 2 * width());
    tile.kernels().gated_activation_backward(d_gate_up, d_gated, gate_up, spec_.activation);
    gate_and_up_.backward(tile, d_x, d_gate_up, x);
    tile.all_reduce(d_x);
  }

 private:
  static constexpr const char* fused_name = "mlp.gate_up_proj";

  int64_t granule(const BlockSetting& setting) const {
    return setting.table.granule_for(spec_.width);
  }
  int64_t width() const { return gate_up_.width / 2; }  // on this tensor-parallel rank

  MlpSpec spec_;
  int64_t hidden_;
  Linear gate_and_up_;
  Linear down_;
  Activation gate_up_;
};

}  // namespace

std::unique_ptr<FeedForward> make_block(const MlpSpec& spec, const BlockSetting& setting) {
  return std::make_unique<Mlp>(spec, setting);
}

}  // namespace longtune
