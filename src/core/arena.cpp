#include "core/arena.h"

#include <numeric>

#include "core/error.h"

namespace longtune {

int64_t Usage::bytes() const { return std::accumulate(parts.begin(), parts.end(), int64_t{0}); }

Usage larger(const Usage& a, const Usage& b) { return b.bytes() > a.bytes() ? b : a; }

Tensor Arena::take(Part part, std::string_view name, DType dtype, int64_t rows, int64_t columns) {
  ensure(open_scopes_ == 0, "lasting buffers are taken below all scratch");
  const int64_t before = top_;
  const Tensor buffer = push(name, dtype, rows, columns);
  lasting_.parts.at(static_cast<size_t>(part)) += top_ - before;
  return buffer;
}

void Arena::rewind_to(const Usage& earlier) {
  earlier_peak_ = peak();
  lasting_ = earlier;
  pop_to(lasting_.bytes());
  peak_ = top_;
}

Usage Arena::peak() const {
  Usage usage = lasting_;
  usage.parts.at(static_cast<size_t>(Part::scratch)) += peak_ - lasting_.bytes();
  return larger(earlier_peak_, usage);
}

Tensor Arena::push(std::string_view name, DType dtype, int64_t rows, int64_t columns) {
  const Tensor buffer{memory_.space, memory_.address + static_cast<uintptr_t>(top_), dtype, rows,
                      columns};
  const int64_t bytes = round_up(buffer.bytes(), alignment);
  if (bytes > memory_.bytes - top_) {
    fail(Failure::run, "A fault in longtune: {} needs {} bytes, and the plan left {} of {}.", name,
         bytes, memory_.bytes - top_, memory_.bytes);
  }
  top_ += bytes;
  peak_ = std::max(peak_, top_);
  return buffer;
}

void Arena::pop_to(int64_t top) {
  if (memory_.on_release) {
    memory_.on_release(
        {memory_.space, memory_.address + static_cast<uintptr_t>(top), DType::byte, 1, top_ - top});
  }
  top_ = top;
}

Scope::~Scope() {
  arena_.pop_to(base_);
  --arena_.open_scopes_;
}

Tensor Scope::take(std::string_view name, DType dtype, int64_t rows, int64_t columns) {
  ensure(depth_ == arena_.open_scopes_, "only the innermost scope takes memory");
  return arena_.push(name, dtype, rows, columns);
}

}  // namespace longtune
