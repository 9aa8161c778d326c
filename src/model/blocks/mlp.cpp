#include "model/blocks/blocks.h"
#include "model/linear.h"

namespace longtune {
namespace {

// y = down(silu(gate(x)) * up(x)). Tensor-parallel ranks split its width.
class Mlp final : public FeedForward {
 public:
  Mlp(const MlpSpec& spec, const BlockSetting& setting)
      : spec_(spec),
        hidden_(setting.hidden),
        gate_(setting.table, widening("mlp.gate_proj", setting.table)),
        up_(setting.table, widening("mlp.up_proj", setting.table)),
        down_(setting.table,
              {.name = "mlp.down_proj",
               .outputs = hidden_,
               .inputs = spec.width,
               .bias = spec.bias,
               .split = {TensorSplit::columns, setting.table.granule_for(spec.width)}}),
        gate_up_{.name = "gate_up",
                 .width = 2 * width(),
                 .kept_by = Keep::all,
                 .lifetime = Activation::Lifetime::tile} {}

  std::vector<Activation> activations() const override { return {gate_up_}; }
  const Activation& inner() const override { return gate_up_; }
  TensorParallelLimit tensor_parallel_limit() const override { return {spec_.width, "MLP width"}; }
  int64_t multiply_adds() const override { return 3 * hidden_ * spec_.width; }

  void project_up(const LayerTile& tile, Tensor gate_up, const Temporary& x) const override {
    gate_.forward(tile, gate_of(gate_up), x);
    up_.forward(tile, up_of(gate_up), x);
  }

  void project_down(const LayerTile& tile, Tensor y, Tensor gate_up) const override {
    Scratch scratch = tile.scratch();
    const Tensor gated = scratch.take("mlp.gated", width());
    tile.kernels().swiglu(gated, gate_up);
    down_.forward(tile, y, gated);
  }

  bool backward_needs_input() const override { return gate_.learns() || up_.learns(); }

  void backward(const LayerTile& tile, Tensor d_x, Tensor d_y, Tensor gate_up,
                Tensor x) const override {
    Scratch scratch = tile.scratch();
    const Tensor gated = scratch.take("mlp.gated", width());
    const Tensor d_gated = scratch.take("mlp.d_gated", width());
    if (down_.learns()) tile.kernels().swiglu(gated, gate_up);
    down_.backward(tile, d_gated, d_y, gated);

    const Tensor d_gate_up = scratch.take("mlp.d_gate_up", 2 * width());
    tile.kernels().swiglu_backward(d_gate_up, d_gated, gate_up);
    gate_.backward(tile, d_x, gate_of(d_gate_up), x);
    up_.backward(tile, d_x, up_of(d_gate_up), x, Write::add);
    tile.all_reduce(d_x);
  }

 private:
  Linear::Spec widening(const char* name, const WeightTable& table) const {
    return {.name = name,
            .outputs = spec_.width,
            .inputs = hidden_,
            .bias = spec_.bias,
            .split = {TensorSplit::rows, table.granule_for(spec_.width)}};
  }

  int64_t width() const { return gate_.outputs(); }  // on this tensor-parallel rank
  Tensor gate_of(Tensor gate_up) const { return gate_up.slice_columns({0, width()}); }
  Tensor up_of(Tensor gate_up) const { return gate_up.slice_columns({width(), 2 * width()}); }

  MlpSpec spec_;
  int64_t hidden_;
  Linear gate_;
  Linear up_;
  Linear down_;
  Activation gate_up_;
};

}  // namespace

std::unique_ptr<FeedForward> make_block(const MlpSpec& spec, const BlockSetting& setting) {
  return std::make_unique<Mlp>(spec, setting);
}

}  // namespace longtune
