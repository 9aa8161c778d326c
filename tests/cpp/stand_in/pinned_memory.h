#pragma once

#include <vector>

#include "stand_in/pages.h"

namespace longtune::stand_in {

// The host's registered pages. A real copy may run at any time until the host waits for the device.
// So the host sees nothing of what copies wrote before `settle`, and must not change what they use.
class PinnedMemory {
 public:
  void pin(Span pages);
  void unpin(Span pages);

  std::vector<Span> registrations() const;

  // Empty if the address is not registered.
  Span registration_around(int64_t address) const;

  // Where a copy reads or writes these bytes.
  std::byte* use(Span bytes);

  // The host has waited for the device.
  void settle();

 private:
  struct Region {
    Span pages;
    std::vector<Span> in_use;  // offsets, of which no two spans meet
    // At the offsets in use: what the host had there at first, and what copies see.
    std::vector<std::byte> at_first;
    std::vector<std::byte> for_copies;
  };

  Region& region_of(Span bytes);

  std::vector<Region> regions_;
};

}  // namespace longtune::stand_in
