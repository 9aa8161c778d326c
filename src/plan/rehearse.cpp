#include "plan/rehearse.h"

#include <numeric>
#include <set>

namespace longtune {
namespace {

void rehearse_step(ModelRunner& runner, const Job& job, std::span<const int64_t> lengths) {
  std::vector<Sample> samples;
  for (const int64_t length : lengths) samples.push_back({length});
  if (!job.task.learns) {
    runner.trainer().evaluate(samples);
    return;
  }
  // An update goes on into the next step, so it comes first.
  runner.optimizer().apply({job.optimizer});
  runner.trainer().compute_gradients(samples, 1);
}

// Sequences of the mean length stand for all sequences. A step halfway through their prompts and
// one halfway through their answers stand for all steps.
void rehearse_answers(Generator& generator, std::span<const int64_t> lengths, int64_t new_tokens) {
  const Layout& layout = generator.layout();
  Rehearsal& rehearsal = *generator.device().backend().rehearsal();
  const int64_t length =
      divide_up(std::reduce(lengths.begin(), lengths.end()), std::ssize(lengths));
  const int64_t answer = std::clamp<int64_t>(new_tokens, 1, length);
  const int64_t own = divide_up(std::ssize(lengths), layout.mesh.data);
  const int64_t at_once =
      std::min({own, generator.most_sequences(), generator.cache().most_sequences_of(length)});
  const auto take_steps = [&](double steps, const std::vector<Feed>& feeds) {
    rehearsal.multiplied(steps, [&] { generator.forward(feeds); });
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

// The least work that takes all of a generator's memory. A prompt of one token would be decoded,
// which takes less.
void rehearse_shortest_answer(Generator& generator) {
  rehearse_answers(generator, std::array{std::min<int64_t>(3, generator.layout().sequence_tokens)},
                   1);
}

void rehearse_shortest_step(ModelRunner& runner, const Job& job) {
  rehearse_step(runner, job, std::array<int64_t, 1>{1});
}

// If all layers are equal, no stage of a pipeline takes more memory than its two ends or its second
// stage, which is the first to get a spare layer.
std::set<int64_t> stages_that_may_be_fullest(const ModelConfig& model, int64_t stages) {
  std::set<int64_t> chosen{0, std::min<int64_t>(1, stages - 1), stages - 1};
  if (std::ranges::count(model.layers, model.layers.front()) == model.layer_count()) return chosen;
  for (int64_t stage = 0; stage < stages; ++stage) chosen.insert(stage);
  return chosen;
}

// The most that `work(runner)` takes on any rank.
template <typename Work>
Footprint fullest_footprint(const Job& job, const Layout& layout, const Traits& traits, Work work) {
  const Mesh& mesh = layout.mesh;
  Footprint fullest;
  for (const int64_t stage : stages_that_may_be_fullest(job.model.config, mesh.pipeline)) {
    Rehearsal rehearsal{traits, {stage * mesh.tensor, mesh.devices()}};
    Device device{rehearsal, {}, rehearsal};
    ModelRunner runner{device, job, layout};
    work(runner);
    fullest = larger_arenas(fullest, device.peak());
  }
  return fullest;
}

}  // namespace

Rehearsed rehearse(const Job& job, const Layout& layout, const Traits& traits,
                   std::span<const int64_t> lengths, Rank rank, Loops loops) {
  Rehearsal rehearsal{traits, rank, loops};
  Device device{rehearsal, {}, rehearsal};
  ModelRunner runner{device, job, layout};
  if (job.task.generates) {
    rehearse_answers(runner.start_generating(job, layout), lengths, job.workload.new_tokens);
  } else {
    rehearse_step(runner, job, lengths);
  }
  return {.footprint = device.peak(),
          .step = rehearsal.tally(),
          .update = rehearsal.stretches(),
          .shapes = rehearsal.shapes()};
}

Footprint footprint_of(const Job& job, const Layout& layout, const Traits& traits) {
  return fullest_footprint(job, layout, traits, [&](ModelRunner& runner) {
    if (job.task.generates) {
      rehearse_shortest_answer(runner.start_generating(job, layout));
    } else {
      rehearse_shortest_step(runner, job);
    }
  });
}

Footprint larger_arenas(const Footprint& a, const Footprint& b) {
  return {.device = larger(a.device, b.device),
          .host = larger(a.host, b.host),
          .disk = larger(a.disk, b.disk)};
}

Footprint footprint_of_turns(const Job& training, const Layout& training_layout,
                             const Job& generation, const Layout& generation_layout,
                             Afterwards afterwards, const Traits& traits) {
  return fullest_footprint(training, training_layout, traits, [&](ModelRunner& runner) {
    rehearse_shortest_step(runner, training);
    if (afterwards == Afterwards::training_is_over) runner.end_training();
    rehearse_shortest_answer(runner.start_generating(generation, generation_layout));
  });
}

KernelShapes kernel_shapes_of(const Job& job, const Traits& traits) {
  const Layout smallest{
      .tile_tokens = 1, .sequence_tokens = 1, .keep = job.task.learns ? Keep::all : Keep::nothing};
  return rehearse(job, smallest, traits, std::array<int64_t, 1>{1}).shapes;
}

}  // namespace longtune
