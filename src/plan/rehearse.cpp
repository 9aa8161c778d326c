#include "plan/rehearse.h"

#include <numeric>
#include <set>

namespace longtune {
namespace {

std::vector<Sample> samples_of(std::span<const int64_t> lengths) {
  std::vector<Sample> samples;
  for (const int64_t length : lengths) samples.push_back({length});
  return samples;
}

void rehearse_step(ModelRunner& runner, const Job& job, std::span<const int64_t> lengths) {
  const std::vector<Sample> samples = samples_of(lengths);
  if (!job.task.learns) {
    runner.trainer().evaluate(samples);
    return;
  }
  // An update goes on into the next step, so it comes first.
  runner.optimizer().apply({job.optimizer});
  runner.trainer().compute_gradients(samples, 1);
}

// What one copy of the model answers.
struct Answers {
  int64_t count;
  int64_t length;  // with the prompt
  int64_t new_tokens;
  int64_t group_size = 1;
};

int64_t mean_of(std::span<const int64_t> lengths) {
  return divide_up(std::reduce(lengths.begin(), lengths.end()), std::ssize(lengths));
}

// Sequences of the mean length stand for all sequences. A step halfway through their prompts and
// one halfway through their answers stand for all steps.
void rehearse_answers(Generator& generator, Answers answers) {
  const Layout& layout = generator.layout();
  Rehearsal& rehearsal = *generator.device().backend().rehearsal();
  const int64_t length = answers.length;
  const int64_t answer = std::clamp<int64_t>(answers.new_tokens, 1, length);
  const int64_t prompts = answers.count / answers.group_size;
  const int64_t at_once = std::min(
      {answers.count, generator.most_sequences(), generator.cache().most_sequences_of(length)});
  const auto take_steps = [&](double steps, const std::vector<Feed>& feeds) {
    rehearsal.multiplied(steps, [&] { generator.forward(feeds); });
  };

  const int64_t prompt = length - answer;
  const int64_t piece = std::clamp<int64_t>(prompt, 1, layout.tile_tokens);
  const int64_t pieces = std::min({at_once, prompts, layout.tile_tokens / piece});
  const Span halfway = Span{0, piece}.shifted(std::max<int64_t>(prompt - piece, 0) / 2);
  take_steps(static_cast<double>(prompts * prompt) / static_cast<double>(pieces * piece),
             std::vector<Feed>(pieces, {.positions = halfway}));
  const int64_t end = length - answer / 2;
  take_steps(static_cast<double>(divide_up(answers.count, at_once) * answer),
             std::vector<Feed>(at_once, {.positions = {end - 1, end}, .predicts = true}));
}

// The least work that takes all of a generator's memory. A prompt of one token would be decoded,
// which takes less.
void rehearse_shortest_answer(Generator& generator) {
  const int64_t length = std::min<int64_t>(3, generator.layout().sequence_tokens);
  rehearse_answers(generator, {.count = 1, .length = length, .new_tokens = 1});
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

// The same for the stages of a `GenerationTurn`: the first, the last, and one for each other series
// of layers.
std::vector<int64_t> stages_that_differ(const Architecture& model, int64_t stages) {
  const std::vector<Span> layers = layers_of_stages(model, stages);
  const auto specs_of = [&](int64_t stage) {
    return std::span{model.config.layers}.subspan(layers[stage].begin, layers[stage].size());
  };
  std::vector<int64_t> chosen;
  for (int64_t stage = 0; stage < stages; ++stage) {
    const auto covers = [&](int64_t earlier) {
      const std::span own = specs_of(stage);
      return std::ranges::mismatch(own, specs_of(earlier)).in1 == own.end();
    };
    if (stage + 1 == stages || std::ranges::none_of(chosen, covers)) chosen.push_back(stage);
  }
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
    rehearse_answers(runner.start_generating(job, layout),
                     {.count = divide_up(std::ssize(lengths), layout.mesh.data),
                      .length = mean_of(lengths),
                      .new_tokens = job.workload.new_tokens});
  } else {
    rehearse_step(runner, job, lengths);
  }
  return {.footprint = device.peak(),
          .step = rehearsal.tally(),
          .update = rehearsal.stretches(),
          .shapes = rehearsal.shapes()};
}

// The stages of a pipeline take turns and share their gathers. So a rank that runs all layers, with
// the same shards, takes as long as they do together.
Tally rehearse_round(const Job& job, const Layout& layout, const Traits& traits, Rank rank) {
  GenerationTurn turn = generation_turn(job, layout);
  Mesh& mesh = turn.layout.mesh;
  mesh.data *= std::exchange(mesh.pipeline, 1);
  Rehearsal rehearsal{traits, rank};
  Device device{rehearsal, {}, rehearsal};
  ModelRunner runner{device, job, layout};
  const Workload& workload = turn.job.workload;
  rehearse_answers(runner.start_generating(turn.job, turn.layout),
                   {.count = workload.step_samples,
                    .length = mean_of(workload.typical_step),
                    .new_tokens = workload.new_tokens,
                    .group_size = workload.rounds.value().group_size});
  return rehearsal.tally();
}

Tally rehearse_scoring(const Job& job, const Layout& layout, const Traits& traits,
                       std::span<const int64_t> lengths, Rank rank) {
  Rehearsal rehearsal{traits, rank};
  Device device{rehearsal, {}, rehearsal};
  ModelRunner runner{device, job, layout};
  runner.trainer().evaluate(samples_of(lengths));
  return rehearsal.tally();
}

Footprint footprint_of(const Job& job, const Layout& layout, const Traits& traits) {
  const Footprint own = footprint_of_own_work(job, layout, traits);
  if (!job.workload.rounds || job.task.generates) return own;
  return larger_arenas(own, memory_of(generation_turn(job, layout), job, layout, traits).arenas);
}

TurnMemory memory_of(const GenerationTurn& turn, const Job& steps, const Layout& training,
                     const Traits& traits) {
  const Mesh& mesh = turn.layout.mesh;
  TurnMemory most;
  for (const int64_t stage : stages_that_differ(steps.model, mesh.pipeline)) {
    Rehearsal rehearsal{traits, {stage * mesh.tensor, mesh.devices()}};
    Device device{rehearsal, {}, rehearsal};
    ModelRunner runner{device, steps, training};
    rehearse_shortest_answer(runner.start_generating(turn.job, turn.layout));
    const Usage& lasting = device.arena(Space::device).lasting();
    most.arenas = larger_arenas(most.arenas, device.peak());
    most.cache_bytes =
        std::max(most.cache_bytes, lasting.parts.at(static_cast<size_t>(Part::activations)));
  }
  return most;
}

Footprint footprint_of_own_work(const Job& job, const Layout& layout, const Traits& traits) {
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
