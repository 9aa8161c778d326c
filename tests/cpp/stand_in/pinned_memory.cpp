#include "stand_in/pinned_memory.h"

#include <algorithm>
#include <cstring>

#include "stand_in/rules.h"

namespace longtune::stand_in {
namespace {

std::vector<Span> without(Span whole, const std::vector<Span>& parts) {
  std::vector<Span> rest{whole};
  for (const Span part : parts) {
    if (!meet(whole, part)) continue;
    for (const Span piece : std::exchange(rest, {})) {
      for (const Span side : {Span{whole.begin, part.begin}, Span{part.end, whole.end}}) {
        if (meet(piece, side)) rest.push_back(piece.overlap(side));
      }
    }
  }
  return rest;
}

}  // namespace

void PinnedMemory::pin(Span pages) {
  for (const Region& region : regions_) {
    require(!meet(region.pages, pages), "pages are registered once");
  }
  const std::vector<std::byte> blank(pages.size());
  regions_.push_back({pages, {}, blank, blank});
}

void PinnedMemory::unpin(Span pages) {
  expect(region_of(pages).in_use.empty(), "the host waits for copies before it unregisters pages");
  std::erase_if(regions_, [&](const Region& region) { return region.pages == pages; });
}

std::vector<Span> PinnedMemory::registrations() const {
  std::vector<Span> all;
  all.reserve(regions_.size());
  for (const Region& region : regions_) all.push_back(region.pages);
  return all;
}

Span PinnedMemory::registration_around(int64_t address) const {
  for (const Region& region : regions_) {
    if (holds(region.pages, {address, address + 1})) return region.pages;
  }
  return {};
}

std::byte* PinnedMemory::use(Span bytes) {
  Region& region = region_of(bytes);
  const Span offsets = bytes.shifted(-region.pages.begin);
  for (const Span fresh : without(offsets, region.in_use)) {
    const std::byte* host = pointer_to(region.pages.begin + fresh.begin);
    std::memcpy(&region.at_first[fresh.begin], host, fresh.size());
    std::memcpy(&region.for_copies[fresh.begin], host, fresh.size());
    region.in_use.push_back(fresh);
  }
  return &region.for_copies[offsets.begin];
}

void PinnedMemory::settle() {
  for (Region& region : regions_) {
    for (const Span used : std::exchange(region.in_use, {})) {
      std::byte* host = pointer_to(region.pages.begin + used.begin);
      expect(std::memcmp(host, &region.at_first[used.begin], used.size()) == 0,
             "the host waits for a copy before it changes the copy's bytes");
      std::memcpy(host, &region.for_copies[used.begin], used.size());
    }
  }
}

PinnedMemory::Region& PinnedMemory::region_of(Span bytes) {
  const auto region = std::find_if(regions_.begin(), regions_.end(),
                                   [&](const Region& some) { return holds(some.pages, bytes); });
  require(region != regions_.end(), "host memory is registered");
  return *region;
}

}  // namespace longtune::stand_in
