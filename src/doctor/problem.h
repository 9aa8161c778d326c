#pragma once

#include <algorithm>
#include <string>
#include <vector>

namespace longtune {

// Something about the machine that blocks a run, or that deserves a warning.
struct Problem {
  std::string cause;    // one of the names in docs/doctor.md
  std::string message;  // what is wrong, with the measured numbers
  std::string fix;      // a command to paste into a shell, if one can help
  bool blocks = true;

  std::string text() const { return message + " (" + cause + ")\n  " + fix; }
};

using Problems = std::vector<Problem>;

inline bool any_blocks(const Problems& problems) {
  return std::ranges::any_of(problems, &Problem::blocks);
}

inline std::string blocking_text(const Problems& problems) {
  std::string text;
  for (const Problem& problem : problems) {
    if (problem.blocks) text += (text.empty() ? "" : "\n") + problem.text();
  }
  return text;
}

}  // namespace longtune
