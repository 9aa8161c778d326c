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
  double error = 0;  // half of its last digit

  // Whether a tensor of this size would be printed so, or as less.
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
  std::optional<double> reserved;     // with what is allocated
  std::optional<double> own_process;  // with what is reserved
  std::vector<double> processes;      // those listed by id, which in a container include our own

  // Far more was free than was asked for, so another limit refused the request.
  bool had_room() const { return request && free > request->bytes + gib; }
  // What other processes hold, where the figures tell.
  std::optional<double> held_by_others() const;
};

// From squeezed text that starts with the message, in any of PyTorch's formats.
MemoryMessage read_memory_message(std::string_view text);

}  // namespace longtune::logs
