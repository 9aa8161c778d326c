#pragma once

#include "generate/batcher.h"
#include "inputs/model_source.h"

namespace longtune {

// The options, and where they are silent the model's generation config. Only the leader's front is
// asked for a token.
AnswerRules chosen_answer_rules(const Settings& settings, const ModelSource& source,
                                const Services& services, const HostCollectives& collectives);

// None if only the cache limits an answer.
std::optional<int64_t> chosen_new_tokens(const Settings& settings, const ModelSource& source);

// The most tokens of a prompt with its answer. None if the prompts decide.
std::optional<int64_t> chosen_room(const Settings& settings, const ModelSource& source);

}  // namespace longtune
