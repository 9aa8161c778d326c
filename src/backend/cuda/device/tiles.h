#pragma once

// A block's tile of a matmul on the tensor cores. The block goes along the depth, which is the
// dimension that is summed over, in steps. While it multiplies one step's panels of the two
// factors, those of the next steps are on their way to shared memory.

#include "backend/cuda/device/quantized.h"

namespace longtune::cuda::fused {

// Rows and columns of a factor as it is stored.
struct Corner {
  int row;
  int column;

  Corner operator+(Corner other) const { return {row + other.row, column + other.column}; }
};

// One step's bfloat16 values of a factor: `side` rows or columns of the tile, by `depth`. They keep
// the order that they have in memory, where the depth runs either along the rows or down them.
template <int side, int depth, bool depth_along_rows>
struct Panel {
  static constexpr int row_packs = (depth_along_rows ? depth : side) / pack_size;
  static constexpr int packs_a_thread = side * depth / pack_size / block_threads;

  Words packs[packs_a_thread * block_threads];

  static Corner corner(int on_side, int in_depth) {
    return depth_along_rows ? Corner{on_side, in_depth} : Corner{in_depth, on_side};
  }

  // Neighbouring threads bring neighbouring packs. A thread's packs lie one below the other.
  static Corner first_pack() {
    const uint32_t thread = thread_index();
    return {static_cast<int>(thread / row_packs), static_cast<int>(thread % row_packs) * pack_size};
  }
  static Corner from_first_pack(int turn, int in_depth) {
    return corner(0, in_depth) + Corner{turn * (block_threads / row_packs), 0};
  }
  Words& own_pack(int turn) { return at(first_pack(), from_first_pack(turn, 0)); }

  // The banks of shared memory hold eight packs side by side. Each of eight rows has its packs in
  // another order, so that packs one below the other are in different banks too.
  //
  // `shift` is a constant, and goes down by a multiple of eight rows. Kept apart from the thread's
  // own corner, those take no register.
  Words& at(Corner own, Corner shift) {
    constexpr uint32_t rows_side_by_side = row_packs < 8 ? 8 / row_packs : 1;
    const uint32_t row = own.row;
    const uint32_t pack = static_cast<uint32_t>(own.column + shift.column) / pack_size;
    const uint32_t order = row / rows_side_by_side % (8 / rows_side_by_side);
    return *(&packs[row * row_packs + (pack ^ order)] + shift.row * row_packs);
  }

  // 16 by 16 values as four squares: both halves of the side at the first eight of the depth, and
  // then at the rest. The last two arguments are constants.
  Words squares(int on_side, int side_shift, int in_depth) {
    const int thread = thread_index();
    const Corner own = corner(on_side + (thread & 8), (thread & 16) / 2) + Corner{thread & 7, 0};
    const Words* row = &at(own, corner(side_shift, in_depth));
    return depth_along_rows ? load_squares(row) : load_squares_transposed(row);
  }
};

// The part of a factor from some corner on. It reads as zeros beyond its size.
struct Window {
  int64_t first_row;
  int first_column;
  int rows;
  int columns;

  Window from(Corner first) const {
    return {first_row + first.row, first_column + first.column, rows - first.row,
            columns - first.column};
  }
  bool holds(Corner value) const { return value.row < rows && value.column < columns; }
};

// The slow way to fill a panel, for any sizes and strides. `value(corner)` gives float32.
template <typename Target, typename Value>
void fill_by_values(Target& panel, const Window& own, int depth, Value value) {
#ifdef __CUDACC_RTC__
#pragma unroll 1  // Several turns at once would take registers from the sums.
#endif
  for (int word = 0; word < 4 * Target::packs_a_thread; ++word) {
    const auto in_pair = [&](int i) {
      const Corner at = Target::from_first_pack(word / 4, depth) + Corner{0, word % 4 * 2 + i};
      return own.holds(at) ? value(at) : 0;
    };
    panel.own_pack(word / 4).words[word % 4] = bfloat16_pair(in_pair(0), in_pair(1));
  }
}

// Brings panels of a bfloat16 matrix. Whole and aligned packs do not pass through registers.
template <typename Target>
class PlainReader {
 public:
  PlainReader(const Matrix& matrix, Window window)
      : own_(window.from(Target::first_pack())),
        first_(address_of<uint16_t>(matrix, own_.first_row, own_.first_column)),
        stride_(matrix.stride),
        has_whole_packs_(reinterpret_cast<uintptr_t>(matrix.data) % sizeof(Words) == 0 &&
                         (matrix.stride | matrix.columns) % pack_size == 0) {}

  void start(Target& panel, int depth) const {
    if (!has_whole_packs_) {
      return fill_by_values(panel, own_, depth,
                            [&](Corner at) { return float_of(uint32_t{*address(at)} << 16U); });
    }
    unrolled<Target::packs_a_thread>([&](int turn) {
      const Corner pack = Target::from_first_pack(turn, depth);
      start_copy(&panel.own_pack(turn), address(pack), own_.holds(pack));
    });
  }

  void finish(Target& /*panel*/, int /*depth*/) const {}

 private:
  const uint16_t* address(Corner at) const { return first_ + (at.row * stride_ + at.column); }

  Window own_;
  const uint16_t* first_;
  int64_t stride_;
  bool has_whole_packs_;
};

// Brings panels of a quantized matrix. `start` asks for the codes, and `finish` decodes them.
template <typename Target>
class QuantizedReader {
 public:
  // Every thread of the block must call it.
  QuantizedReader(const Quantized& matrix, Window window)
      : matrix_(matrix),
        code_values_(shared_code_values(matrix)),
        own_(window.from(Target::first_pack())) {}

  void start(Target& /*panel*/, int depth) {
    unrolled<Target::packs_a_thread>([&](int turn) {
      const Corner pack = Target::from_first_pack(turn, depth);
      const bool reads = matrix_.has_whole_packs && own_.holds(pack);
      coded_[turn] = reads ? row_of(pack).fetch(column_of(pack)) : CodedPack{};
    });
  }

  void finish(Target& panel, int depth) const {
    if (!matrix_.has_whole_packs) {
      return fill_by_values(panel, own_, depth,
                            [&](Corner at) { return row_of(at).value(column_of(at)); });
    }
    unrolled<Target::packs_a_thread>([&](int turn) {
      const Corner pack = Target::from_first_pack(turn, depth);
      const Pack values = row_of(pack).decode(coded_[turn], column_of(pack));
      panel.own_pack(turn) = rounded(values, Format::bfloat16).front;
    });
  }

 private:
  QuantizedRow row_of(Corner value) const {
    return {matrix_, code_values_, own_.first_row + value.row};
  }
  uint32_t column_of(Corner value) const { return own_.first_column + value.column; }

  const Quantized& matrix_;
  const float* code_values_;
  Window own_;
  CodedPack coded_[Target::packs_a_thread];
};

// A tile's sums, which its warps share out in a grid. With `decodes`, the table of codes takes some
// of the shared memory.
template <typename Tile, bool left_along_rows, bool right_along_rows, bool decodes = false>
class TileProduct {
 public:
  using Left = Panel<Tile::rows, Tile::depth, left_along_rows>;
  using Right = Panel<Tile::columns, Tile::depth, right_along_rows>;

  // Only so many rows and columns of the tile are wanted.
  TileProduct(int rows, int columns) : rows_(rows), columns_(columns) {}

  // Every thread of the block must call this and `write`.
  template <typename LeftReader, typename RightReader>
  void add(LeftReader left, RightReader right, int depth) {
    Stage* all = shared<Memory>().stages;
    int filled = 0;
    for (int next = 0; next < depth + lead; next += Tile::depth) {
      await_copies<stage_count - 2>();
      barrier();  // This step's panels are whole, and nobody still reads the last step's.
      Stage& coming = all[filled];
      filled = filled + 1 == stage_count ? 0 : filled + 1;
      if (next < depth) {
        left.start(coming.left, next);
        right.start(coming.right, next);
      }
      close_copies();
      if (has_work() && next >= lead) multiply(all[filled]);
      if (next < depth) right.finish(coming.right, next);
    }
  }

  // The sums pass through shared memory, so that each thread gets whole packs of them.
  void write(const Matrix& out, int64_t row, int64_t column, float scale, bool adds) const {
    auto& strips = shared<Memory>().strips;
    constexpr int row_packs = Tile::columns / pack_size;
    for (int strip = 0; strip < strips_a_warp && strip * strip_rows < rows_; ++strip) {
      barrier();
      unrolled<strips_a_warp>([&](int each) {
        if (has_work() && each == strip) lay_out(strips[warp() / warps_across], sums_[each]);
      });
      barrier();
      for (int pack = thread_index(); pack < warps_down * strip_rows * row_packs;
           pack += block_threads) {
        const int down = pack / row_packs / strip_rows;
        const int in_strip = pack / row_packs % strip_rows;
        const int in_tile = down * warp_rows + strip * strip_rows + in_strip;
        const Place place = place_before(columns_, row + in_tile, pack % row_packs * pack_size);
        if (in_tile >= rows_ || place.empty()) continue;
        const float* sums = strips[down].sums[in_strip] + place.column;
        assign_or_add(out, place.shifted(column), adds,
                      [&] { return pack_of([&](int i) { return scale * sums[i]; }); });
      }
    }
  }

 private:
  static constexpr int strip_rows = 16;  // of one instruction's sums, which are 8 columns wide
  static constexpr int warp_rows = Tile::warp_rows;
  static constexpr int warp_columns = Tile::warp_columns;
  static constexpr int warps_down = Tile::rows / warp_rows;
  static constexpr int warps_across = Tile::columns / warp_columns;
  static constexpr int strips_a_warp = warp_rows / strip_rows;
  static constexpr int sums_a_strip = warp_columns / 8;

  struct Stage {
    Left left;
    Right right;
  };
  static constexpr int stage_count =
      (most_shared_bytes - (decodes ? sizeof(CodeValues) : 0)) / sizeof(Stage);
  static constexpr int lead = (stage_count - 1) * Tile::depth;

  struct alignas(16) Strip {
    float sums[strip_rows][Tile::columns + 8];  // Neighbouring rows start in different banks.
  };

  union Memory {
    Stage stages[stage_count];
    Strip strips[warps_down];
  };

  static uint32_t warp() { return static_cast<uint32_t>(thread_index()) / warp_threads; }
  static int lane() { return thread_index() & (warp_threads - 1); }
  static int first_row() { return static_cast<int>(warp() / warps_across) * warp_rows; }
  static int first_column() { return static_cast<int>(warp() % warps_across) * warp_columns; }

  bool has_work() const {
    return warp() < warps_down * warps_across && first_row() < rows_ && first_column() < columns_;
  }

  void multiply(Stage& stage) {
    unrolled<Tile::depth / 16>([&](int slice) {
      const int depth = slice * 16;
      Words right[sums_a_strip / 2];
      unrolled<sums_a_strip / 2>(
          [&](int pair) { right[pair] = stage.right.squares(first_column(), pair * 16, depth); });
      unrolled<strips_a_warp>([&](int strip) {
        const Words left = stage.left.squares(first_row(), strip * strip_rows, depth);
        unrolled<sums_a_strip>([&](int across) {
          const Words& both = right[across / 2];
          multiply_add(sums_[strip][across], left, both.words[across % 2],
                       both.words[across % 2 + 2]);
        });
      });
    });
  }

  static void lay_out(Strip& strip, const ProductSums (&sums)[sums_a_strip]) {
    unrolled<4 * sums_a_strip>([&](int turn) {
      const int across = turn / 4;
      const int i = turn % 4;
      strip.sums[lane() / 4 + i / 2 * 8][first_column() + across * 8 + lane() % 4 * 2 + i % 2] =
          sums[across].values[i];
    });
  }

  int rows_;
  int columns_;
  ProductSums sums_[strips_a_warp][sums_a_strip] = {};
};

}  // namespace longtune::cuda::fused
