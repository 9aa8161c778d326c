#include "plan/rehearse.h"

#include <numeric>

#include "generate/generator.h"

namespace longtune {
namespace {

void rehearse_step(Device& device, const Job& job, const Layout& layout,
                   std::span<const int64_t> lengths) {
  std::vector<Sample> samples;
  for (const int64_t length : lengths) samples.push_back({length});
  ModelWeights weights{device, job.weights_under(layout)};
  Trainer trainer{weights, job, layout};
  if (!job.learns()) return void(trainer.evaluate(samples));
  trainer.compute_gradients(samples, 1);
  trainer.apply({job.optimizer});
}

// Sequences of the mean length stand for all, and steps halfway through their prompts and their
// answers for every step.
void rehearse_answers(Device& device, const Job& job, const Layout& layout,
                      std::span<const int64_t> lengths) {
  ModelWeights weights{device, job.weights_under(layout)};
  Generator generator{weights, job, layout};
  const int64_t length =
      divide_up(std::reduce(lengths.begin(), lengths.end()), std::ssize(lengths));
  const int64_t answer = std::clamp<int64_t>(job.new_tokens, 1, length);
  const int64_t own = divide_up(std::ssize(lengths), layout.mesh.data);
  const int64_t at_once = std::min({own, generator.most_sequences(), layout.row_tokens / length});
  const auto take_steps = [&](double steps, const std::vector<Feed>& feeds) {
    device.backend().rehearsal()->multiplied(steps, [&] { generator.forward(feeds); });
  };

  const int64_t prompt = length - answer;
  const int64_t piece = std::clamp<int64_t>(prompt, 1, layout.tile_tokens);
  const int64_t pieces = std::min(at_once, layout.tile_tokens / piece);
  const Span halfway = Span{0, piece}.shifted(std::max<int64_t>(prompt - piece, 0) / 2);
  take_steps(static_cast<double>(own * prompt) / static_cast<double>(pieces * piece),
             std::vector<Feed>(pieces, {.positions = halfway}));
  const int64_t end = length - answer / 2;
  take_steps(static_cast<double>(divide_up(own, at_once) * answer),
             std::vector<Feed>(at_once, {.positions = {end - 1, end}, .predicts = true}));
}

Usage larger(const Usage& a, const Usage& b) { return b.bytes() > a.bytes() ? b : a; }

}  // namespace

Rehearsed rehearse(const Job& job, const Layout& layout, const Traits& traits,
                   std::span<const int64_t> lengths, Rank rank, Loops loops) {
  Rehearsal rehearsal{traits, rank, loops};
  Device device{rehearsal, {}, rehearsal};
  (job.task == Task::generation ? rehearse_answers : rehearse_step)(device, job, layout, lengths);
  return {device.peak(), rehearsal.tally(), rehearsal.shapes()};
}

Footprint footprint_of(const Job& job, const Layout& layout, const Traits& traits) {
  const Mesh& mesh = layout.mesh;
  Job shortest = job;
  shortest.new_tokens = 1;
  // A prompt of one token would be decoded, and so take less than others.
  const std::array lengths{job.task == Task::generation ? std::min<int64_t>(3, layout.row_tokens)
                                                        : 1};
  Footprint fullest;
  for (const int64_t place :
       std::set<int64_t>{0, std::min<int64_t>(1, mesh.pipeline - 1), mesh.pipeline - 1}) {
    const Footprint own =
        rehearse(shortest, layout, traits, lengths, {place * mesh.tensor, mesh.devices()})
            .footprint;
    fullest = {larger(fullest.device, own.device), larger(fullest.host, own.host),
               larger(fullest.disk, own.disk)};
  }
  return fullest;
}

KernelShapes kernel_shapes_of(const Job& job, const Traits& traits) {
  const Layout smallest{
      .tile_tokens = 1, .row_tokens = 1, .keep = job.learns() ? Keep::all : Keep::nothing};
  return rehearse(job, smallest, traits, std::array<int64_t, 1>{1}).shapes;
}

}  // namespace longtune
