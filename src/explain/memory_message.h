#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace longtune::logs {

// Sizes are doubles throughout: a log's figures are rounded, and may be absurd.
inline constexpr double mib = 1 << 20;
inline constexpr double gib = 1 << 30;

std::string bytes_text(double bytes);

// A size as PyTorch printed it.
struct Printed {
  double bytes = 0;
  double error = 0;  // the rounding error: half a unit of the last printed digit

  // Whether PyTorch would print a tensor of this size as this figure, or as a smaller figure.
  bool matches(double tensor_bytes) const;
  bool exceeds(double tensor_bytes) const;
};

// The figures of an out-of-memory message. It may have been cut short anywhere.
struct MemoryMessage {
  std::optional<Printed> request;
  std::optional<int> gpu;
  std::optional<double> capacity;
  std::optional<double> free;
  std::optional<double> allocated;
  std::optional<double> reserved;     // including `allocated`
  std::optional<double> own_process;  // including `reserved`
  std::vector<double> processes;  // listed by id; in a container, the failed process is among them

  // Whether far more memory was free than was requested, so that some other limit must apply.
  bool had_room() const { return request && free > request->bytes + gib; }
  // The memory that other processes hold, if the figures are enough to work it out.
  std::optional<double> held_by_others() const;
};

// Parses `squeezed` text that starts with the message, in any of PyTorch's formats.
MemoryMessage read_memory_message(std::string_view text);

}  // namespace longtune::logs
