#pragma once

// Moves packs between registers and matrices of any format: 16 bytes at a time where a pack is
// whole and aligned, and otherwise value by value.

#include "backend/cuda/device/pack.h"

namespace longtune::cuda::fused {

// Where a pack lies. It reads as zeros beyond the first `count` values, which alone are written.
struct Place {
  int64_t row;
  int64_t column;
  int count;

  bool empty() const { return count == 0; }
  Place in_row(int64_t other) const { return {other, column, count}; }
  Place shifted(int64_t columns) const { return {row, column + columns, count}; }
};

// The pack at `column` of a row whose values stop at `end`.
inline Place place_before(int64_t end, int64_t row, int64_t column) {
  const int64_t left = column < end ? end - column : 0;
  return {row, column, left < pack_size ? static_cast<int>(left) : pack_size};
}

template <typename T>
T* address_of(const Matrix& matrix, int64_t row, int64_t column = 0) {
  return static_cast<T*>(matrix.data) + (row * matrix.stride + column);
}

template <typename T>
T& element(const Matrix& matrix, int64_t row, int64_t column = 0) {
  return *address_of<T>(matrix, row, column);
}

inline bool moves_whole(const void* address, Place place) {
  return place.count == pack_size && reinterpret_cast<uintptr_t>(address) % sizeof(Words) == 0;
}

// A pack as memory holds it. A thread waits for memory only when it widens one, so kernels fetch
// all that they need first.
struct Packet {
  Words front;
  Words back;  // float32 alone needs it
  Format format;

  uint32_t word(int i) const { return i < 4 ? front.words[i] : back.words[i - 4]; }
  uint16_t half_word(int i) const { return static_cast<uint16_t>(word(i / 2) >> (i % 2 * 16)); }
};

inline Pack widen(const Packet& packet) {
  if (packet.format == Format::bfloat16) {
    return pack_of([&](int i) { return float_of(uint32_t{packet.half_word(i)} << 16U); });
  }
  if (packet.format == Format::float16) {
    return pack_of([&](int i) { return widen_float16(packet.half_word(i)); });
  }
  return pack_of([&](int i) { return float_of(packet.word(i)); });
}

// To float32 or bfloat16.
inline Packet rounded(const Pack& pack, Format format) {
  if (format == Format::bfloat16) {
    const auto pair = [&](int i) { return bfloat16_pair(pack[i], pack[i + 1]); };
    return {{{pair(0), pair(2), pair(4), pair(6)}}, {}, format};
  }
  const auto word = [&](int i) { return bits_of(pack[i]); };
  return {{{word(0), word(1), word(2), word(3)}}, {{word(4), word(5), word(6), word(7)}}, format};
}

inline Packet fetch(const Matrix& matrix, Place place) {
  const Format format = matrix.format;
  if (format == Format::float32) {
    const auto* from = address_of<uint32_t>(matrix, place.row, place.column);
    if (moves_whole(from, place)) {
      const auto* whole = reinterpret_cast<const Words*>(from);
      return {whole[0], whole[1], format};
    }
    const auto word = [&](int i) { return i < place.count ? from[i] : 0U; };
    return {{{word(0), word(1), word(2), word(3)}}, {{word(4), word(5), word(6), word(7)}}, format};
  }
  const auto* from = address_of<uint16_t>(matrix, place.row, place.column);
  if (moves_whole(from, place)) return {*reinterpret_cast<const Words*>(from), {}, format};
  const auto half_word = [&](int i) { return i < place.count ? uint32_t{from[i]} : 0U; };
  const auto pair = [&](int i) { return half_word(i) | half_word(i + 1) << 16U; };
  return {{{pair(0), pair(2), pair(4), pair(6)}}, {}, format};
}

inline Pack load(const Matrix& matrix, Place place) { return widen(fetch(matrix, place)); }

// For a matrix that is always float32, which leaves NVRTC less to compile.
inline Pack load_wide(Matrix matrix, Place place) {
  matrix.format = Format::float32;
  return load(matrix, place);
}

// Calls `visit(i)` for each value that lies at the place.
template <typename Visit>
void each_value(Place place, Visit visit) {
  for (int i = 0; i < pack_size; ++i) {
    if (i < place.count) visit(i);
  }
}

inline void store(const Matrix& matrix, Place place, const Pack& pack) {
  const Packet packet = rounded(pack, matrix.format);
  if (matrix.format == Format::bfloat16) {
    auto* to = address_of<uint16_t>(matrix, place.row, place.column);
    if (!moves_whole(to, place)) {
      return each_value(place, [&](int i) { to[i] = packet.half_word(i); });
    }
    store_words(reinterpret_cast<Words*>(to), packet.front);
  } else {
    auto* to = address_of<uint32_t>(matrix, place.row, place.column);
    if (!moves_whole(to, place)) return each_value(place, [&](int i) { to[i] = packet.word(i); });
    store_words(reinterpret_cast<Words*>(to), packet.front);
    store_words(reinterpret_cast<Words*>(to) + 1, packet.back);
  }
}

inline void store_wide(Matrix matrix, Place place, const Pack& pack) {
  matrix.format = Format::float32;
  store(matrix, place, pack);
}

// Stores `value()`, added to what is there if `adds`. The old values travel while it is computed.
template <typename Value>
void assign_or_add(const Matrix& matrix, Place place, bool adds, Value value) {
  const Packet before = adds ? fetch(matrix, place) : Packet{};
  const Pack pack = value();
  store(matrix, place, adds ? widen(before) + pack : pack);
}

// The matrix is float32.
inline void add_atomically(const Matrix& matrix, Place place, const Pack& pack) {
  auto* sums = address_of<float>(matrix, place.row, place.column);
  each_value(place, [&](int i) { add_atomically(sums[i], pack[i]); });
}

}  // namespace longtune::cuda::fused
