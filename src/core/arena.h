#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>

#include "core/tensor.h"

namespace longtune {

// The categories by which a plan reports memory.
enum class Part { weights, gradients, optimizer, activations, attention, transfers, scratch };
inline constexpr std::array<std::string_view, 7> part_names{
    "weights", "gradients", "optimizer", "activations", "attention", "transfers", "scratch"};

struct Usage {
  std::array<int64_t, part_names.size()> parts{};

  int64_t bytes() const;
  bool operator==(const Usage&) const = default;
};

// The one with more bytes, or else the first.
Usage larger(const Usage& a, const Usage& b);

// One allocation of a back end.
struct Memory {
  Space space = Space::device;
  uintptr_t address = 0;
  int64_t bytes = 0;
  std::shared_ptr<void> owner;
  // Optional. Called with each range of bytes that is given back.
  std::function<void(Tensor)> on_release;
};

// Hands out one block of memory from the bottom up: first lasting buffers, then a stack of scopes.
// It never grows.
class Arena {
 public:
  static constexpr int64_t alignment = 256;

  explicit Arena(Memory memory) : memory_(std::move(memory)) {}

  // A lasting buffer: it lives until the arena is rewound past it. No scope may be open.
  Tensor take(Part part, std::string_view name, DType dtype, int64_t rows, int64_t columns);

  const Usage& lasting() const { return lasting_; }
  // Gives back all buffers that were taken since `lasting()` had this value. No scope may be open.
  void rewind_to(const Usage& earlier);

  // The most that has been in use at once.
  Usage peak() const;

 private:
  friend class Scope;

  Tensor push(std::string_view name, DType dtype, int64_t rows, int64_t columns);
  void pop_to(int64_t top);

  Memory memory_;
  Usage lasting_;
  int64_t top_ = 0;
  int64_t peak_ = 0;  // since the last rewind
  Usage earlier_peak_;
  int open_scopes_ = 0;
};

// Scratch memory, given back when the scope ends. Only the innermost scope may take more.
class Scope {
 public:
  explicit Scope(Arena& arena) : arena_(arena), base_(arena.top_), depth_(++arena.open_scopes_) {}
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;
  ~Scope();

  Tensor take(std::string_view name, DType dtype, int64_t rows, int64_t columns);

 private:
  Arena& arena_;
  int64_t base_;
  int depth_;
};

// A multiple of this many values keeps that alignment, whichever type the weights have.
inline constexpr int64_t aligned_values = Arena::alignment / size_of(DType::bfloat16);

}  // namespace longtune
