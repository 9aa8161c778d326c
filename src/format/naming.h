#pragma once

#include <optional>
#include <string>
#include <vector>

namespace longtune {

// Inside the engine, modules and tensors have the names of a ...ForCausalLM. A naming says how
// those names begin somewhere else, such as in the files of a multimodal model. By default they
// begin the same.
struct Naming {
  struct Prefix {
    std::string in_engine;
    std::string outside;
  };

  std::vector<Prefix> prefixes = {};

  // A name that begins with none of the prefixes stays as it is.
  std::string outside(std::string_view name) const {
    for (const Prefix& prefix : prefixes) {
      if (name.starts_with(prefix.in_engine))
        return prefix.outside + std::string{name.substr(prefix.in_engine.size())};
    }
    return std::string{name};
  }

  // No value for a name that begins with none of the prefixes.
  std::optional<std::string> in_engine(std::string_view name) const {
    for (const Prefix& prefix : prefixes) {
      if (name.starts_with(prefix.outside))
        return prefix.in_engine + std::string{name.substr(prefix.outside.size())};
    }
    return {};
  }

  // For the same names with `start` before them.
  Naming after(const std::string& start) const {
    Naming longer;
    for (const Prefix& prefix : prefixes)
      longer.prefixes.push_back({start + prefix.in_engine, start + prefix.outside});
    return longer;
  }
};

}  // namespace longtune
