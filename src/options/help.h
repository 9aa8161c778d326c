#pragma once

#include <string>

#include "options/option_table.h"

namespace longtune {

inline constexpr std::string_view overview =
    R"(Usage: longtune COMMAND [CONFIG_FILE] [--OPTION VALUE]...

  sft        Fine-tunes a model, fully or with LoRA.
  dpo        Trains it on pairs of a chosen and a rejected answer.
  spin       Trains it by self-play.
  embed      Turns it into a text encoder.
  chat       Talks to a model in the terminal.
  generate   Answers each row of a data set.
  encode     Writes a vector for each text of a data set.
  plan ...   Says whether one of those fits this machine, and how.
  merge      Folds an adapter into its model.
  doctor     Says whether this machine can train.
  explain    Names the cause of another trainer's failed run, from its log.

longtune COMMAND --help lists a command's options.)";

std::string help(Call call);

// The page docs/options.md.
std::string options_page();

}  // namespace longtune
