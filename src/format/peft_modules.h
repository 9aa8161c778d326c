#pragma once

#include "format/json.h"

namespace longtune {

// What a LoraConfig says about each of some modules, which are named as PEFT sees them.
struct PeftModule {
  std::string name;
  std::string left_out_by = {};  // the field that keeps LoRA off it, if one does
  std::string rank_key = {};     // its key in rank_pattern, if it has one
  std::string alpha_key = {};
};

// Fills in all but the names, by PEFT's rules. Returns the fields whose regular expression only
// Python can read. They have left nothing out.
std::vector<std::string> match_modules(std::vector<PeftModule>& modules, const Fields& config);

}  // namespace longtune
