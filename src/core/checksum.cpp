#include "core/checksum.h"

#include <vector>

#include "core/random.h"
#include "core/span.h"

namespace longtune {

uint64_t checksum_of(const File& file, int64_t offset, int64_t bytes) {
  constexpr int64_t piece_bytes = 1 << 18;
  uint64_t sum = 0;
  uint64_t index = 0;
  for (int64_t done = 0; done < bytes; done += piece_bytes) {
    const int64_t count = std::min(piece_bytes, bytes - done);
    std::vector<uint64_t> words(static_cast<size_t>(divide_up(count, sizeof(uint64_t))));
    file.read(offset + done, words.data(), count);
    for (const uint64_t word : words) sum += derive(word, index++);
  }
  return sum;
}

}  // namespace longtune
