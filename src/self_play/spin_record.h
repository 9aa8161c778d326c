#pragma once

#include <nlohmann/json.hpp>

#include "format/json.h"
#include "inputs/provenance.h"
#include "train/checkpoint.h"

namespace longtune {

// Marks a folder as a self-play run's, and records what the run started from.
inline constexpr std::string_view spin_file = "spin.json";

struct SpinRecord {
  // A resumed run must share these two. The first release recorded no `model_identity`.
  Json start;
  Provenance model;

  std::string template_date;  // of the first start, if that is known
  int64_t token_rules = todays_token_rules;
  // The first this many iterations have pairs that were made under earlier token rules. They cannot
  // be checked against the data, and stay as they are.
  int64_t kept_iterations = 0;
};

SpinRecord read_spin_record(const Path& folder);
void write_spin_record(const Path& folder, const SpinRecord& record);

// The name of a part in which the two records differ. Empty if there is none.
std::string first_change(const SpinRecord& earlier, const SpinRecord& now);

}  // namespace longtune
