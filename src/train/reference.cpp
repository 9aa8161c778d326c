#include "train/reference.h"

#include <array>
#include <bit>

namespace longtune {
namespace {

struct ReferenceHeader {
  std::array<char, 8> format{'l', 't', 'r', 'e', 'f', '0', '0', '1'};
  uint64_t start = 0;
};
static_assert(std::endian::native == std::endian::little);

}  // namespace

std::optional<Reference> read_reference(const Path& path) {
  constexpr int64_t header_bytes = sizeof(ReferenceHeader);
  if (!exists(path)) return {};
  const File file{path, File::Mode::read};
  ReferenceHeader header;
  if (file.size() < header_bytes) return {};
  file.read(0, &header, header_bytes);
  if (header.format != ReferenceHeader{}.format) return {};
  std::vector<double> values(static_cast<size_t>(file.size() - header_bytes) / sizeof(double));
  file.read(header_bytes, values.data(), std::ssize(bytes_in(values)));
  return Reference{header.start, std::move(values)};
}

void write_reference(const Path& path, const Reference& reference) {
  const ReferenceHeader header{.start = reference.start};
  write_text(path,
             std::string{bytes_in(std::span{&header, 1})}.append(bytes_in(reference.surprisals)));
}

void append_to_reference(const Path& path, std::span<const double> surprisals) {
  const File file{path, File::Mode::append};
  file.append(bytes_in(surprisals));
  file.sync();
}

}  // namespace longtune
