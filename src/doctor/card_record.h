#pragma once

#include <set>

#include "backend/backend.h"
#include "core/file.h"

namespace longtune {

// What the last self-test found on this kind of card, with this driver, PyTorch and longtune. A
// record that cannot be read or written only means another test.
struct CardRecord {
  bool passed = false;
  std::set<std::string> failed_fused;

  static CardRecord read(const Card& card, bool fused);
  void write(const Card& card, bool fused) const;
};

}  // namespace longtune
