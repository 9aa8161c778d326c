#pragma once

#include <algorithm>
#include <string>
#include <vector>

namespace longtune {

// Something about the machine that is in a run's way, or that its user should know of.
struct Problem {
  std::string cause;    // as docs/doctor.md lists them
  std::string message;  // with the numbers
  std::string fix;      // to paste, where a command can help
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
