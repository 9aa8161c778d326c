#include <array>

#include "model/blocks/blocks.h"
#include "model/blocks/interleaved.h"
#include "model/blocks/recurrence.h"
#include "model/linear.h"
#include "model/norm.h"

namespace longtune {
namespace {

std::vector<Linear::Projection> input_projections(const DeltaNetSpec& spec) {
  const DeltaHeads& heads = spec.heads;
  const auto by_key_heads = [&](const char* name, int64_t width) {
    return Linear::Projection{.name = name_within("linear_attn", name),
                              .outputs = width,
                              .granule = width / heads.key_heads};
  };
  if (spec.is_grouped_by_heads) {
    return {by_key_heads("in_proj_qkvz", 2 * heads.key_width() + 2 * heads.value_width()),
            by_key_heads("in_proj_ba", 2 * heads.value_heads)};
  }
  return {by_key_heads("in_proj_qkv", heads.key_width()),
          by_key_heads("in_proj_qkv", heads.key_width()),
          by_key_heads("in_proj_qkv", heads.value_width()),
          by_key_heads("in_proj_z", heads.value_width()),
          by_key_heads("in_proj_b", heads.value_heads),
          by_key_heads("in_proj_a", heads.value_heads)};
}

// Where each of the six quantities lies in the output of those projections.
struct InputColumns {
  Interleaved queries, keys, values, gates, strengths, decays;
};

InputColumns input_columns(const DeltaNetSpec& spec, const Linear& input, const DeltaHeads& own) {
  if (!spec.is_grouped_by_heads) {
    const auto whole = [&](size_t projection) { return Interleaved{input.columns_of(projection)}; };
    return {whole(0), whole(1), whole(2), whole(3), whole(4), whole(5)};
  }
  std::array<Span, 2> last;  // in a key head's run of each projection
  const auto next = [&](size_t projection, int64_t width) {
    Span& part = last.at(projection);
    part = Span{0, width / own.key_heads}.shifted(part.end);
    return Interleaved{input.columns_of(projection), own.key_heads, part};
  };
  return {next(0, own.key_width()),   next(0, own.key_width()), next(0, own.value_width()),
          next(0, own.value_width()), next(1, own.value_heads), next(1, own.value_heads)};
}

// Qwen's linear attention. Tensor-parallel ranks split its key heads.
//
//   (q | k | v | z | b | a) = input(x)
//   y = output(norm(recurrence(q | k | v | b | a)) * silu(z))
class DeltaNet final : public Mixer {
 public:
  DeltaNet(const DeltaNetSpec& spec, const BlockSetting& setting)
      : spec_(spec),
        hidden_(setting.hidden),
        input_(setting.table, {.projections = input_projections(spec),
                               .inputs = hidden_,
                               .bias = false,
                               .split = TensorSplit::rows,
                               .low_rank_name = "heads.low_rank",
                               .repeat = Linear::Repeat::all_tiles_first}),
        recurrence_(setting.table, spec),
        norm_(setting.table, "linear_attn.norm.weight", spec.heads.value_dim, spec.norm,
              Norm::Gradients::differ),
        output_(setting.table, {.projections = {{"linear_attn.out_proj", hidden_,
                                                 spec.heads.value_width() / spec.heads.key_heads}},
                                .inputs = spec.heads.value_width(),
                                .bias = false,
                                .split = TensorSplit::columns,
                                .low_rank_name = "output.low_rank",
                                .repeat = Linear::Repeat::tile_by_tile}),
        columns_(input_columns(spec, input_, recurrence_.heads())) {}

  std::vector<Activation> activations() const override {
    std::vector all = recurrence_.activations();
    all.insert(all.end(),
               {projected_, gates_, mixed_, d_mixed_, input_.low_rank(), output_.low_rank()});
    return all;
  }
  const Activation& projected() const override { return projected_; }
  const Activation& mixed() const override { return mixed_; }
  CacheSpec cache() const override { return {.state_values = recurrence_.cached_values()}; }
  TensorParallelLimit tensor_parallel_limit() const override {
    return {spec_.heads.key_heads, "number of key heads in linear attention"};
  }
  // A token reads the state twice, and writes it once.
  int64_t multiply_adds(int64_t /*length*/) const override {
    int64_t widths = spec_.heads.value_width();
    for (const Linear::Projection& part : input_projections(spec_)) widths += part.outputs;
    return hidden_ * widths + 3 * spec_.heads.state_values();
  }

  void project_in(const LayerTile& tile, const Temporary& x) const override {
    Scratch scratch = tile.scratch();
    const Tensor all = scratch.take("delta.projected", input_.outputs());
    input_.forward(tile, all, x);
    const Lease projected = tile.write(projected_);
    each_quantity(projected, Lease{tile.write(gates_)}, [&](const Interleaved& place, Tensor own) {
      place.take(tile.kernels(), own, all);
    });
  }

  void project_out(const LayerTile& tile, Tensor y, const Lease& mixed) const override {
    Scratch scratch = tile.scratch();
    const Tensor gated = scratch.take("delta.gated", width());
    {
      const Temporary pair = gates_and_normed(tile, Lease{tile.read(gates_)}, mixed);
      tile.kernels().gated_activation(gated, pair, Gate::silu);
    }
    output_.forward(tile, y, gated);
  }

  void project_out_backward(const LayerTile& tile, const Temporary& d_y,
                            Tensor mixed) const override {
    Kernels& kernels = tile.kernels();
    const Lease gates = tile.update(gates_);
    const Temporary pair = gates_and_normed(tile, gates, mixed);
    Scratch scratch = tile.scratch();
    const Tensor gated = scratch.take("delta.gated", width());
    const Tensor d_gated = scratch.take("delta.d_gated", width());
    if (output_.learns()) kernels.gated_activation(gated, pair, Gate::silu);
    output_.backward(tile, d_gated, d_y, gated);

    const Tensor d_pair = scratch.take("delta.d_gates_and_normed", 2 * width());
    kernels.gated_activation_backward(d_pair, d_gated, pair, Gate::silu);
    kernels.convert(gates, front(d_pair));
    norm_.backward(tile, Lease{tile.write(d_mixed_)}, back(d_pair), mixed, Write::assign);
  }

  void mix_backward(const LayerPass& layer) const override {
    recurrence_.backward(layer, layer[projected_], layer[d_mixed_]);
  }

  void project_in_backward(const LayerTile& tile, Tensor d_x, const Temporary& x) const override {
    Scratch scratch = tile.scratch();
    const Tensor d_all = scratch.take("delta.d_projected", input_.outputs());
    {
      const Lease d_projected = tile.read(projected_);
      each_quantity(
          d_projected, Lease{tile.read(gates_)},
          [&](const Interleaved& place, Tensor own) { place.put(tile.kernels(), d_all, own); });
    }
    input_.backward(tile, d_x, d_all, x);
    if (!d_x.empty()) tile.all_reduce(d_x);
  }

 private:
  void mix_sequence(const LayerPass& layer) const override {
    recurrence_.forward(layer, layer[mixed_], layer[projected_]);
  }

  void decode(const LayerPass& layer, const Decoding& decoding) const override {
    layer.each_tile([&](const LayerTile& tile) {
      recurrence_.decode(tile, Lease{tile.write(mixed_)}, Lease{tile.read(projected_)}, decoding);
    });
  }

  // Calls `body(its place in the projections' output, its place in the activations)`.
  template <typename Body>
  void each_quantity(Tensor projected, Tensor gates, Body body) const {
    const Recurrence::Columns& own = recurrence_.columns();
    body(columns_.queries, projected.slice_columns(own.queries));
    body(columns_.keys, projected.slice_columns(own.keys));
    body(columns_.values, projected.slice_columns(own.values));
    body(columns_.strengths, projected.slice_columns(own.strengths));
    body(columns_.decays, projected.slice_columns(own.decays));
    body(columns_.gates, gates);
  }

  // (z | norm(mixed)), as the kernel of a gated MLP takes them.
  Temporary gates_and_normed(const LayerTile& tile, Tensor gates, Tensor mixed) const {
    return {tile, "delta.gates_and_normed", 2 * width(), [&](Tensor pair) {
              tile.kernels().convert(front(pair), gates);
              norm_.forward(tile, back(pair), mixed);
            }};
  }
  Tensor front(Tensor pair) const { return pair.slice_columns({0, width()}); }
  Tensor back(Tensor pair) const { return pair.slice_columns({width(), 2 * width()}); }
  int64_t width() const { return recurrence_.heads().value_width(); }  // on this rank

  DeltaNetSpec spec_;
  int64_t hidden_;
  Linear input_;
  Recurrence recurrence_;
  Norm norm_;
  Linear output_;
  InputColumns columns_;

  // They have the names of attention's, so that both kinds of layer use the same memory. The
  // backward pass turns the first two into their gradients.
  Activation projected_{.name = "queries", .width = recurrence_.inputs(), .kept_by = Keep::all};
  Activation gates_{.name = "gates", .width = width(), .kept_by = Keep::all};
  Activation mixed_{.name = "attended", .width = width(), .kept_by = Keep::attention};
  Activation d_mixed_{.name = "d_attention", .width = width(), .is_for_backward = true};
};

}  // namespace

std::unique_ptr<Mixer> make_block(const DeltaNetSpec& spec, const BlockSetting& setting) {
  return std::make_unique<DeltaNet>(spec, setting);
}

}  // namespace longtune
