#pragma once

#include <string_view>

namespace longtune::logs {

// What a process was doing when it failed.
enum class Site {
  unknown,
  startup,  // before any weight is on the card
  pinning,
  weights,  // loading, casting or gathering them
  replica,
  optimizer,
  backward,  // whose frames do not say which operator
  layer,     // any part of forward but the next four
  mask,
  scores,
  mlp,
  logits,
  predictions  // gathering an evaluation's outputs
};

struct Traceback {
  Site site = Site::unknown;
  std::string_view clue;  // the table's words that gave the site away
  bool evaluates = false;
  bool ends_in_a_forward = false;
};

// From squeezed text. The innermost frame that is known decides.
Traceback read_traceback(std::string_view text);

}  // namespace longtune::logs
