#include <map>
#include <nlohmann/json.hpp>

#include "commands/commands.h"
#include "core/text.h"
#include "inputs/model_identity.h"
#include "inputs/resumer.h"
#include "outputs/meter.h"
#include "outputs/output_folder.h"
#include "session/generation_session.h"

namespace longtune {
namespace {

// Holds answers back until those before them are whole.
class AnswerQueue {
 public:
  explicit AnswerQueue(int64_t first) : next_(first) {}

  int64_t handed_over() const { return next_; }
  int64_t tokens() const { return tokens_; }
  int64_t unfinished() const { return unfinished_; }

  void add(const Batcher::Token& token) {
    Answer& answer = waiting_[token.number];
    answer.ids.push_back(token.id);
    answer.last = token;
    ++tokens_;
    unfinished_ += token.is_last && !token.is_stop ? 1 : 0;
  }

  template <typename Take>
  void hand_over(Take take) {
    for (auto first = waiting_.begin();
         first != waiting_.end() && first->first == next_ && first->second.last.is_last; ++next_) {
      take(first->second.ids, first->second.last.is_stop);
      first = waiting_.erase(first);
    }
  }

 private:
  struct Answer {
    std::vector<int32_t> ids;
    Batcher::Token last;
  };

  std::map<int64_t, Answer> waiting_;
  int64_t next_;
  int64_t tokens_ = 0;
  int64_t unfinished_ = 0;
};

std::string_view how_to_answer_the_rest(const Options& options, const AnswerQueue& queue) {
  if (options.command() == Command::spin) return how_to_go_on;
  return options.flag("overwrite_output_file") && queue.handed_over() > 0
             ? "To go on, run the same command without --overwrite_output_file."
             : "To go on, run the same command again.";
}

void answer_from(AnswerQueue& queue, const Prompts& prompts, Batcher& batcher,
                 RankContext& rank_context, const Options& options) {
  Front& front = rank_context.front();
  const int64_t all = prompts.ids.size();
  Meter meter{front, "Answered", queue.handed_over(), all};
  const auto admit = [&](int64_t number) {
    const Sample prompt = prompts.ids[number];
    return batcher.admit(number, {prompt.ids, static_cast<size_t>(prompt.length)},
                         prompts.lengths[number]);
  };
  for (int64_t next = queue.handed_over(); queue.handed_over() < all;) {
    while (next < all && admit(next)) ++next;
    const Batcher::Step step = batcher.step(front.stop_requested());
    for (const Batcher::Token& token : step.tokens) queue.add(token);
    queue.hand_over([&](std::span<const int32_t> ids, bool ended) {
      if (rank_context.collectives().leads()) front.take_answer(ids, ended);
    });
    meter.show(queue.handed_over(), queue.tokens());
    if (!step.stopped) continue;
    fail(Failure::stopped, "Stopped, with {} of {} in {}. {}", grouped(queue.handed_over()),
         counted(all, "answer"), options.text("output_file"),
         how_to_answer_the_rest(options, queue));
  }
}

}  // namespace

Json answer_all(RankContext& rank_context, const Options& options, Front::Split split) {
  Front& front = rank_context.front();
  const HostCollectives collectives = rank_context.collectives();
  ModelSource source = rank_context.source_for(options);
  const std::optional<Prompts> prompts = read_prompts(options, source, front, collectives, split);
  if (!prompts) return {};
  AnswerQueue queue{collectives.share(collectives.leads() ? front.open_answers() : 0).front()};
  const auto check_author = [&](const std::optional<StoredModel>& weights) {
    const Json identity = model_identity(source, weights, collectives);
    collectives.lead([&] { resumer_of(front).hold_answers_to(json_text(identity)); });
    if (queue.handed_over() == 0) return;
    front.say(fmt::format("{} has {} of {} already.", options.text("output_file"),
                          grouped(queue.handed_over()), counted(prompts->ids.size(), "answer")));
  };
  Json result{{"output_file", options.text("output_file")},
              {"rows", prompts->ids.size()},
              {"new_tokens", 0},
              {"seconds", 0}};
  if (queue.handed_over() == prompts->ids.size()) {
    const std::optional<StoredModel> weights = weights_if_at_hand(source, collectives);
    check_author(weights);
    if (!weights && collectives.leads())
      front.warn(
          "The model's weights cannot be read, so nothing shows that they gave these answers.");
    return result;
  }

  GenerationSession session{rank_context,     options,
                            source,           answer_demand(options, source, &*prompts),
                            prompts->longest, check_author};
  const auto began = std::chrono::steady_clock::now();
  answer_from(queue, *prompts, session.batcher(), rank_context, options);
  result.update({{"new_tokens", queue.tokens()}, {"seconds", seconds_since(began)}});
  if (queue.unfinished() > 0) {
    front.say(fmt::format("--max_new_tokens or --max_length cut {} short.",
                          counted(queue.unfinished(), "answer")));
  }
  result.update(session.report());
  return result;
}

Json generate(const Options& options, Front& front, Network& network) {
  if (!options.has("dataset_name")) refuse("Name the prompts with --dataset_name.");
  if (!options.has("output_file")) refuse("Name a file for the answers with --output_file.");
  RankContext rank_context{front, network};
  return answer_all(rank_context, options, Front::Split::training);
}

}  // namespace longtune
