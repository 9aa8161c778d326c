#include <nlohmann/json.hpp>

#include "commands/commands.h"
#include "core/text.h"
#include "inputs/answer_rules.h"
#include "session/generation_session.h"

namespace longtune {
namespace {

// The conversation so far, once it leaves room for an answer. Empty when the user has left.
std::vector<int32_t> next_fitting_prompt(const Services& services, const ModelSource& source,
                                         int64_t room) {
  for (;;) {
    std::vector<int32_t> prompt = services.answers.next_prompt(source.tokenizer_folder());
    checked_sample({std::ssize(prompt), prompt.data(), prompt.data()}, "The conversation",
                   source.model().config.vocabulary);
    if (std::ssize(prompt) < room) return prompt;
    services.reporter.warn(fmt::format(
        "With that message the conversation has {}, and the cache has room for {} with the answer. "
        "Write less, start afresh with /reset, or run again with a larger --max_length.",
        counted(std::ssize(prompt), "token"), grouped(room)));
  }
}

// Until it ends, or the user has had enough. Returns whether the model ended it.
bool stream_answer(std::vector<int32_t>& answer, Batcher& batcher, RankContext& rank_context) {
  for (;;) {
    const Batcher::Step step = batcher.step(rank_context.services().control.stop_requested());
    for (const Batcher::Token& token : step.tokens) {
      answer.push_back(token.id);
      if (rank_context.collectives().leads() && !token.is_stop)
        rank_context.services().answers.take_token(token.id);
      if (token.is_last) return token.is_stop;
    }
    if (!step.stopped) continue;
    batcher.abandon_all();
    return false;
  }
}

}  // namespace

Json chat(const Settings& settings, const Services& services, Network& network) {
  RankContext rank_context{services, network};
  const HostCollectives collectives = rank_context.collectives();
  ModelSource source{settings, services};
  if (collectives.leads())
    services.tokenizer.end_token(source.tokenizer_folder());  // A faulty tokenizer shows now.
  const int64_t room = *chosen_room(settings, source);
  const int64_t new_tokens = chosen_new_tokens(settings, source).value_or(room);
  GenerationSession session{rank_context, settings, source,
                            answer_demand(settings, source, nullptr)};
  Batcher& batcher = session.batcher();

  Json turns = Json::array();
  for (;;) {
    std::vector<int32_t> prompt;
    if (collectives.leads()) prompt = next_fitting_prompt(services, source, room);
    collectives.broadcast(prompt);
    if (prompt.empty()) break;
    const int64_t fed_before = batcher.fed_tokens();
    const int64_t length = std::ssize(prompt);
    ensure(batcher.admit(std::ssize(turns), prompt, std::min(length + new_tokens, room)),
           "an idle cache has room");
    std::vector<int32_t> answer;
    const bool ended = stream_answer(answer, batcher, rank_context);
    if (collectives.leads()) services.answers.take_answer(answer, ended);
    if (collectives.leads() && !ended && length + std::ssize(answer) == room) {
      services.reporter.warn(fmt::format(
          "The answer was cut, since the cache is full at {}. Start afresh with /reset.",
          counted(room, "token")));
    }
    turns.push_back({{"prompt_tokens", length},
                     {"new_tokens", answer.size()},
                     {"computed_tokens", batcher.fed_tokens() - fed_before}});
  }
  Json result = session.report();
  result["turns"] = turns;
  return result;
}

}  // namespace longtune
