#define HWY_TARGET_INCLUDE "backend/cpu/delta/matrices.cpp"
#include "backend/cpu/each_target.h"

#include <algorithm>
#include <bit>

#include "backend/cpu/blocks-inl.h"
#include "backend/cpu/delta/matrices-inl.h"

HWY_BEFORE_NAMESPACE();
namespace longtune::cpu::HWY_NAMESPACE {
namespace {

// A matrix as the innermost loops see it.
struct Grid {
  explicit Grid(const Factor& factor)
      : data(factor.tensor.data<float>()),
        row_stride(factor.transposed ? 1 : factor.tensor.stride()),
        column_stride(factor.transposed ? factor.tensor.stride() : 1) {}

  float* row(int64_t index) const { return data + index * row_stride; }

  float* data;
  int64_t row_stride;
  int64_t column_stride;
};

// out = kept * out + a b.
struct Operands {
  Grid out;
  Grid a;
  Grid b;
  float kept;
};

// The patch of the result that begins at this row and column, summed in registers.
template <int64_t rows, int64_t vectors>
HWY_NOINLINE void sum_patch(const Operands& all, int64_t row, int64_t column, Span depth) {
  Registers<rows * vectors> sums;
#pragma GCC unroll 24
  for (Floats& sum : sums) sum = splat(0);
  const float* a = all.a.row(row) + depth.begin * all.a.column_stride;
  const float* b = all.b.row(depth.begin) + column;
#pragma GCC unroll 2
  for (int64_t step = depth.begin; step < depth.end; ++step) {
#pragma GCC unroll 6
    for (int64_t i = 0; i < rows; ++i) {
      const Floats left = hn::Set(float_tag, a[i * all.a.row_stride]);
#pragma GCC unroll 4
      for (int64_t j = 0; j < vectors; ++j) {
        sums[i * vectors + j] = hn::MulAdd(left, load(b + j * lanes), sums[i * vectors + j]);
      }
    }
    a += all.a.column_stride;
    b += all.b.row_stride;
  }
  const Grid out = all.out;
  const float kept = all.kept;
#pragma GCC unroll 24
  for (int64_t index = 0; index < rows * vectors; ++index) {
    float* to = out.row(row + index / vectors) + column + index % vectors * lanes;
    store(to, kept == 0 ? sums[index] : hn::MulAdd(splat(kept), load(to), sums[index]));
  }
}

// Covers a strip of columns with patches, and the rows left over with lower ones. depth_of(rows)
// is the columns of `a` in which those rows have values.
template <int64_t vectors, int64_t height = patch_rows, typename Depth>
HWY_INLINE void sum_strip(const Operands& all, Span rows, int64_t column, const Depth& depth_of) {
  for (; rows.size() >= height; rows.begin += height) {
    sum_patch<height, vectors>(all, rows.begin, column, depth_of(rows.part(0, height)));
  }
  if constexpr (height > 1) {
    sum_strip<vectors, std::bit_floor(size_t{height - 1})>(all, rows, column, depth_of);
  }
}

// A strip of `b` stays in the first-level cache while all rows of `a` pass.
template <int64_t vectors = panel_vectors, typename Depth>
HWY_INLINE void sum_strips(const Operands& all, Span rows, Span columns, const Depth& depth_of) {
  for (; columns.size() > (vectors - 1) * lanes; columns.begin += vectors * lanes) {
    sum_strip<vectors>(all, rows, columns.begin, depth_of);
  }
  if constexpr (vectors > 1) sum_strips<vectors / 2>(all, rows, columns, depth_of);
}

HWY_INLINE void write_vector(float* to, Floats a, Floats b, Write write) {
  store(to, write == Write::add ? hn::MulAdd(a, b, load(to)) : a * b);
}

HWY_INLINE void scale_row(float* out, const float* in, int64_t columns, float factor, Write write) {
  for (int64_t at = 0; at < columns; at += lanes) {
    write_vector(out + at, splat(factor), load(in + at), write);
  }
}

}  // namespace

void product(Tensor out, Factor a, Tensor b, float kept) {
  const Span depth{0, b.rows()};
  sum_strips({Grid{out}, Grid{a}, Grid{b}, kept}, {0, out.rows()}, {0, out.columns()},
             [&](Span /*rows*/) { return depth; });
}

void add_triangular_product(Tensor out, Factor a, Tensor b) {
  sum_strips({Grid{out}, Grid{a}, Grid{b}, 1}, {0, out.rows()}, {0, out.columns()}, [&](Span rows) {
    return a.transposed ? Span{rows.begin, b.rows()} : Span{0, rows.end};
  });
}

// A block of rows takes what it needs from all earlier blocks at once, and then goes row by row.
void substitute(Tensor x, Tensor y, Factor a, const float* factors) {
  constexpr int64_t block_rows = 4;
  const Operands all{Grid{x}, Grid{a}, Grid{y}, 1};
  const int64_t count = x.rows();
  // The transposed system is solved from its last row.
  const auto in_order = [&](Span steps) {
    return a.transposed ? Span{count - steps.end, count - steps.begin} : steps;
  };
  for (const Span block : Parts{{0, count}, block_rows}) {
    sum_strips(all, in_order(block), {0, x.columns()}, [&](Span /*rows*/) {
      return in_order({0, block.begin});
    });
    for (int64_t step = block.begin; step < block.end; ++step) {
      const int64_t row = in_order({step, step + 1}).begin;
      const Span earlier = in_order({block.begin, step});
      for (int64_t j = earlier.begin; j < earlier.end; ++j) {
        scale_row(all.out.row(row), all.b.row(j), x.columns(),
                  all.a.row(row)[j * all.a.column_stride], Write::add);
      }
      scale_row(all.b.row(row), all.out.row(row), x.columns(), factors[row], Write::assign);
    }
  }
}

void scale_each_row(Tensor out, Tensor in, const float* factors, Write write) {
  const Grid to{out};
  const Grid from{in};
  const int64_t columns = out.columns();
  for (int64_t row = 0; row < out.rows(); ++row) {
    scale_row(to.row(row), from.row(row), columns, factors[row], write);
  }
}

void negate(Tensor values) {
  for (int64_t row = 0; row < values.rows(); ++row) {
    scale_row(values.row<float>(row), values.row<float>(row), values.columns(), -1, Write::assign);
  }
}

void add_values(Tensor out, Tensor in) {
  for (int64_t row = 0; row < out.rows(); ++row) {
    scale_row(out.row<float>(row), in.row<float>(row), out.columns(), 1, Write::add);
  }
}

void multiply_values(Tensor out, Tensor a, Tensor b, Write write) {
  for (int64_t row = 0; row < out.rows(); ++row) {
    auto* to = out.row<float>(row);
    const auto* left = a.row<float>(row);
    const auto* right = b.row<float>(row);
    for (int64_t at = 0; at < out.columns(); at += lanes) {
      write_vector(to + at, load(left + at), load(right + at), write);
    }
  }
}

void add_row_dots(float* sums, Tensor a, Tensor b) {
  const Grid left{a};
  const Grid right{b};
  for (int64_t row = 0; row < a.rows(); ++row) {
    Floats sum = splat(0);
    for (const Span at : Vectors{a.columns()}) {
      const Floats terms = load(left.row(row) + at.begin) * load(right.row(row) + at.begin);
      sum = sum + hn::IfThenElseZero(hn::FirstN(float_tag, static_cast<size_t>(at.size())), terms);
    }
    sums[row] += hn::GetLane(hn::SumOfLanes(float_tag, sum));
  }
}

void clear(Tensor out) {
  for (int64_t row = 0; row < out.rows(); ++row) {
    std::fill_n(out.row<float>(row), out.columns(), 0.0F);
  }
}

}  // namespace longtune::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
