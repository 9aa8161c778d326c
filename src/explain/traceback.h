#pragma once

#include <string_view>

namespace longtune::logs {

// What a process was doing when it failed.
enum class Site {
  unknown,
  startup,  // before any weights are on the GPU
  pinning,
  weights,  // loading, casting or gathering them
  replica,
  optimizer,
  backward,  // Its frames do not show which operator failed.
  layer,     // any part of the forward pass other than the next four
  mask,
  scores,
  mlp,
  logits,
  predictions  // gathering an evaluation's outputs
};

struct Traceback {
  Site site = Site::unknown;
  std::string_view clue;  // the entry of the clue table that identified the site
  bool evaluates = false;
  bool ends_in_a_forward = false;
};

// Parses `squeezed` text. The innermost recognized frame determines the site.
Traceback read_traceback(std::string_view text);

}  // namespace longtune::logs
