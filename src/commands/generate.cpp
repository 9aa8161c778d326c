#include <map>
#include <nlohmann/json.hpp>

#include "commands/commands.h"
#include "core/text.h"
#include "inputs/model_identity.h"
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

std::string_view how_to_answer_the_rest(const Settings& settings, const AnswerQueue& queue) {
  if (settings.command() == Command::spin) return how_to_go_on;
  return settings.output.overwrites_file && queue.handed_over() > 0
             ? "To go on, run the same command without --overwrite_output_file."
             : "To go on, run the same command again.";
}

void answer_from(AnswerQueue& queue, const Prompts& prompts, Batcher& batcher,
                 RankContext& rank_context, const Settings& settings) {
  const Services& services = rank_context.services();
  const int64_t all = prompts.ids.size();
  Meter meter{services.reporter, "Answered", queue.handed_over(), all};
  const auto admit = [&](int64_t number) {
    const Sample prompt = prompts.ids[number];
    return batcher.admit(number, {prompt.ids, static_cast<size_t>(prompt.length)},
                         prompts.lengths[number]);
  };
  services.control.catch_stop_signals();
  for (int64_t next = queue.handed_over(); queue.handed_over() < all;) {
    while (next < all && admit(next)) ++next;
    const Batcher::Step step = batcher.step(services.control.stop_requested());
    for (const Batcher::Token& token : step.tokens) queue.add(token);
    queue.hand_over([&](std::span<const int32_t> ids, bool ended) {
      if (rank_context.collectives().leads()) services.answers.take_answer(ids, ended);
    });
    meter.show(queue.handed_over(), queue.tokens());
    if (!step.stopped) continue;
    fail(Failure::stopped, "Stopped, with {} of {} in {}. {}", grouped(queue.handed_over()),
         counted(all, "answer"), settings.output.file->string(),
         how_to_answer_the_rest(settings, queue));
  }
}

}  // namespace

Json answer_all(RankContext& rank_context, const Settings& settings, DataSplit split) {
  const Services& services = rank_context.services();
  const HostCollectives collectives = rank_context.collectives();
  ModelSource source = rank_context.source_for(settings);
  const std::optional<Prompts> prompts =
      read_prompts(settings, source, services, collectives, split);
  if (!prompts) return {};
  AnswerQueue queue{
      collectives.share(collectives.leads() ? services.answers.open_answers() : 0).front()};
  const auto check_author = [&](const std::optional<StoredModel>& weights) {
    const Json identity = model_identity(source, weights, collectives);
    collectives.lead([&] { services.answers.hold_answers_to(json_text(identity)); });
    if (queue.handed_over() == 0) return;
    services.reporter.say(fmt::format("{} has {} of {} already.", settings.output.file->string(),
                                      grouped(queue.handed_over()),
                                      counted(prompts->ids.size(), "answer")));
  };
  Json result{{"output_file", settings.output.file->string()},
              {"rows", prompts->ids.size()},
              {"new_tokens", 0},
              {"seconds", 0}};
  if (queue.handed_over() == prompts->ids.size()) {
    const std::optional<StoredModel> weights = weights_if_at_hand(source, collectives);
    check_author(weights);
    if (!weights && collectives.leads())
      services.reporter.warn(
          "The model's weights cannot be read, so nothing shows that they gave these answers.");
    return result;
  }

  GenerationSession session{rank_context,     settings,
                            source,           answer_demand(settings, source, &*prompts),
                            prompts->longest, check_author};
  const auto began = std::chrono::steady_clock::now();
  answer_from(queue, *prompts, session.batcher(), rank_context, settings);
  result.update({{"new_tokens", queue.tokens()}, {"seconds", seconds_since(began)}});
  if (queue.unfinished() > 0) {
    services.reporter.say(fmt::format("--max_new_tokens or --max_length cut {} short.",
                                      counted(queue.unfinished(), "answer")));
  }
  result.update(session.report());
  return result;
}

Json generate(const Settings& settings, const Services& services, Network& network) {
  if (!settings.data.origin.name) refuse("Name the prompts with --dataset_name.");
  if (!settings.output.file) refuse("Name a file for the answers with --output_file.");
  RankContext rank_context{services, network};
  return answer_all(rank_context, settings, DataSplit::training);
}

}  // namespace longtune
