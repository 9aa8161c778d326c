#include "objective/next_token.h"

namespace longtune {
namespace {

struct Scorer {
  const Architecture& model;
  const Work& norm;
  const Work& head;

  // In the backward direction, `hidden` becomes its own gradient.
  void score(Tensor total, Tensor hidden, Direction direction) const {
    Kernels& kernels = head.kernels();
    const bool backward = direction == Direction::backward;
    const int64_t vocabulary = model.config.vocabulary;
    Scratch scratch = head.scratch();
    const Tensor normed = scratch.take("loss.normed", hidden.columns());
    const Tensor d_normed = scratch.take("loss.d_normed", hidden.columns());
    const Tensor losses = scratch.take_wide("loss.losses", 1);
    const Tensor logits = scratch.take_wide("loss.logits", vocabulary);
    const Tensor d_logits =
        logits.dtype() == normed.dtype() ? logits : scratch.take("loss.d_logits", vocabulary);

    model.final_norm.forward(norm, normed, hidden);
    model.head.forward(head, logits, normed);
    kernels.cross_entropy(losses, backward ? d_logits : Tensor{}, logits, head.tokens.targets(),
                          head.tokens.loss_weights());
    kernels.add_column_sums(total, losses);
    if (!backward) return;
    model.head.backward(head, d_normed, d_logits, normed);
    model.final_norm.backward(norm, d_normed, d_normed, hidden, Write::assign);
    kernels.convert(hidden, d_normed);
  }
};

}  // namespace

int64_t tokens_scored_at_once(const Layout& layout, int64_t vocabulary) {
  constexpr int64_t most_logits = 1 << 27;
  constexpr int64_t step = 64;
  return std::min(layout.tile_tokens, std::max(step, most_logits / vocabulary / step * step));
}

void add_next_token_loss(Tensor total, const Pass& pass, Decoder& decoder, Direction direction) {
  const Architecture& model = decoder.model();
  const StageWeights norm = decoder.final_norm().acquire({0}, direction);
  const StageWeights head = decoder.vocabulary().acquire({model.head_stage()}, direction);
  const int64_t at_once = tokens_scored_at_once(pass.layout, model.config.vocabulary);
  const bool backward = direction == Direction::backward;

  pass.each_tile([&](const Tile& tile) {
    const Span trained{0, pass.trained_in(tile)};
    const Lease table = pass.token_table.read(tile);
    const TokenTable tokens = TokenTable{table}.slice(trained);
    const Lease stream = backward ? decoder.stream().update(tile) : decoder.stream().read(tile);
    Scratch scratch{pass, tile};
    const Tensor hidden = scratch.take("loss.hidden", stream.columns()).slice(trained);

    if (!trained.empty()) pass.kernels().gather_rows(hidden, stream, tokens.trained_rows());
    for (int64_t part = 0; part < divide_up(trained.size(), at_once); ++part) {
      const Span rows = trained.part(part, at_once);
      const Work norm_work{pass, norm, tokens.slice(rows), at_once};
      const Work head_work{pass, head, tokens.slice(rows), at_once};
      Scorer{model, norm_work, head_work}.score(total, hidden.slice(rows), direction);
    }
    if (!backward) return;
    pass.kernels().fill(stream, 0);
    if (!trained.empty())
      pass.kernels().scatter_add_rows(stream, hidden, tokens.trained_rows(), -1);
  });
}

}  // namespace longtune
