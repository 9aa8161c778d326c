#include "explain/readings.h"

#include <fmt/format.h>

#include <algorithm>

namespace longtune::logs {

std::string where(const Case& failure, std::string_view doing) {
  std::string_view clue = failure.event.traceback.clue;
  if (clue.starts_with("in ")) clue.remove_prefix(3);
  if (clue.ends_with('(')) clue.remove_suffix(1);
  return fmt::format("The traceback ends {}: it shows \"{}\".", doing,
                     clue.substr(0, clue.find('"')));
}

bool is_last_straw(const MemoryMessage& memory) {
  return memory.request &&
         memory.request->bytes < std::min(memory.capacity.value_or(12 * gib) / 50, 512 * mib);
}

}  // namespace longtune::logs
