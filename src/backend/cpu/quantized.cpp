#define HWY_TARGET_INCLUDE "backend/cpu/quantized.cpp"
#include "backend/cpu/each_target.h"

#include <algorithm>
#include <array>

#include "backend/cpu/blocks-inl.h"
#include "backend/cpu/checks.h"
#include "backend/cpu/product.h"
#include "backend/cpu/vector_kernels-inl.h"

// The kernels that read quantized weights.
HWY_BEFORE_NAMESPACE();
namespace longtune::cpu::HWY_NAMESPACE {
namespace {

constexpr int64_t group = QuantizedMatrix::group;
constexpr hn::RebindToSigned<FloatTag> index_tag;

HWY_INLINE Words load_bytes(const uint8_t* from) {
  return hn::PromoteTo(word_tag, hn::LoadU(hn::Rebind<uint8_t, FloatTag>{}, from));
}

// These two turn the codes of one block into values, a vector at a time. `first` is the first
// column of a group, and `at` a column within it.
class FourBitBlock {
 public:
  HWY_INLINE void begin(const float* code_values, float scale) {
    for (int64_t part = 0; part < parts; ++part)
      table_[part] = load(code_values + part * lanes) * hn::Set(float_tag, scale);
  }

  HWY_INLINE Floats values(const uint8_t* row, int64_t first, int64_t at) const {
    const Words both = load_bytes(row + (first >> 1) + at % (group / 2));
    const Words codes = at < group / 2 ? both & splat_word(15) : hn::ShiftRight<4>(both);
    const auto lane = hn::IndicesFromVec(
        float_tag, hn::BitCast(index_tag, parts == 1 ? codes : codes & splat_word(lanes - 1)));
    Floats found = hn::TableLookupLanes(table_[0], lane);
    for (int64_t part = 1; part < parts; ++part) {
      const auto is_before = hn::BitCast(index_tag, codes) < hn::Set(index_tag, part * lanes);
      found = hn::IfThenElse(hn::RebindMask(float_tag, is_before), found,
                             hn::TableLookupLanes(table_[part], lane));
    }
    return found;
  }

 private:
  static constexpr int64_t parts = 16 / lanes;
  Registers<parts> table_;  // the 16 values of this block
};

class Fp8Block {
 public:
  HWY_INLINE void begin(const float* /*code_values*/, float scale) {
    scale_ = hn::Set(float_tag, scale);
  }

  HWY_INLINE Floats values(const uint8_t* row, int64_t first, int64_t at) const {
    const Words codes = load_bytes(row + first + at);
    const Words magnitude = codes & splat_word(0x7F);
    const Floats normal =
        hn::BitCast(float_tag, hn::ShiftLeft<20>(magnitude) + splat_word(120U << 23U));
    // Below 2^-6 the exponent stays, and there is no leading 1.
    const Floats value =
        hn::IfThenElse(normal < splat(0x1p-6), normal + normal - splat(0x1p-6), normal);
    return (value | hn::BitCast(float_tag, hn::ShiftLeft<24>(codes ^ magnitude))) * scale_;
  }

 private:
  Floats scale_;
};

// Whether all rows have their blocks in the same columns, and each group lies in one block. Real
// models' widths are such. Others go value by value.
bool has_whole_groups(const QuantizedMatrix& w) {
  return w.lead_step == 0 && w.block % group == 0 && w.first_lead % group == 0 &&
         w.columns % group == 0;
}

// Calls `body(i, column, values)` for each vector of some columns of the rows from `row` on.
template <typename Block, int64_t rows, typename Body>
HWY_INLINE void each_vector(const QuantizedMatrix& w, int64_t row, Span columns, Body body) {
  const float* code_values = values_of_codes(w.code).data();
  const uint8_t* codes = w.codes(row);
  const float* scales = w.scales(row);
  const int64_t stride = w.words.stride();
  int64_t index = (w.first_lead + columns.begin) / w.block;
  for (int64_t first = columns.begin; first < columns.end; ++index) {
    Block blocks[rows];
#pragma GCC unroll 4
    for (int64_t i = 0; i < rows; ++i) blocks[i].begin(code_values, scales[i * stride + index]);
    const int64_t end = std::min(columns.end, (index + 1) * w.block - w.first_lead);
    for (; first < end; first += group) {
      __builtin_prefetch(codes + rows * (4 * stride + (w.has_four_bits() ? first >> 1 : first)));
#pragma GCC unroll 8
      for (int64_t at = 0; at < group; at += lanes) {
#pragma GCC unroll 4
        for (int64_t i = 0; i < rows; ++i)
          body(i, first + at, blocks[i].values(codes + 4 * i * stride, first, at));
      }
    }
  }
}

template <typename Block>
HWY_NOINLINE void unpack_groups(Row to, const QuantizedMatrix& w, int64_t row, Span columns) {
  each_vector<Block, 1>(w, row, columns,
                        [&](int64_t /*i*/, int64_t column, Floats values) HWY_ATTR {
                          to.store(Span{0, lanes}.shifted(column - columns.begin), values);
                        });
}

// `columns` begin with a group.
void unpack(Row to, const QuantizedMatrix& w, int64_t row, Span columns) {
  if (has_whole_groups(w)) {
    if (w.has_four_bits()) return unpack_groups<FourBitBlock>(to, w, row, columns);
    return unpack_groups<Fp8Block>(to, w, row, columns);
  }
  for (const Span at : Vectors{columns}) {
    std::array<float, lanes> values{};
    for (int64_t lane = 0; lane < at.size(); ++lane) values[lane] = w.value(row, at.begin + lane);
    to.store(at.shifted(-columns.begin), load(values.data()));
  }
}

// The terms are added as dot_rows adds them, so a token has the same bits alone as in a batch.
template <typename Block, int64_t rows>
HWY_INLINE void dot_some(float* out, const float* x, const QuantizedMatrix& w, int64_t row,
                         Span columns) {
  Registers<rows> sums;
  for (Floats& sum : sums) sum = splat(0);
  each_vector<Block, rows>(w, row, columns, [&](int64_t i, int64_t column, Floats values) HWY_ATTR {
    sums[i] = hn::MulAdd(load(x + (column - columns.begin)), values, sums[i]);
  });
#pragma GCC unroll 4
  for (int64_t i = 0; i < rows; ++i) out[row + i] = hn::GetLane(hn::SumOfLanes(float_tag, sums[i]));
}

template <typename Block>
HWY_NOINLINE void dot_one_token(float* out, const float* x, const QuantizedMatrix& w,
                                Span columns) {
  int64_t row = 0;
  for (; row + 4 <= w.rows(); row += 4) dot_some<Block, 4>(out, x, w, row, columns);
  for (; row < w.rows(); ++row) dot_some<Block, 1>(out, x, w, row, columns);
}

// out = x w[:, columns]^T, all float32. One token's weights never leave the registers. For several,
// a few rows at a time are unpacked into the cache.
void dot_columns(Tensor out, Tensor x, const QuantizedMatrix& w, Span columns,
                 ThreadBuffers scratch) {
  if (x.rows() == 1 && has_whole_groups(w)) {
    const auto dot = w.has_four_bits() ? dot_one_token<FourBitBlock> : dot_one_token<Fp8Block>;
    return dot(out.data<float>(), x.data<float>(), w, columns);
  }
  const Tensor band = scratch.take(3, columns.size());
  for (const Span rows : Parts{{0, w.rows()}, band.rows()}) {
    for (int64_t i = 0; i < rows.size(); ++i) unpack({band, i}, w, rows.begin + i, columns);
    dot_rows(out.slice_columns(rows), x, band.first(rows.size()));
  }
}

// A task's part of x fits the workspace as float32.
constexpr Rectangle task{.rows = 32, .columns = 96};
constexpr int64_t task_depth = 4096;

void multiply_task(Tensor out, Tensor x, const QuantizedMatrix& w, Write write,
                   ThreadBuffers scratch) {
  const Tensor staged = scratch.take(x.rows(), task_depth);
  const Tensor terms = scratch.take(out.rows(), out.columns());
  const Tensor sums = scratch.take(out.rows(), out.columns());
  for (const Span columns : Parts{{0, w.columns}, task_depth}) {
    const Tensor part = x.slice_columns(columns);
    dot_columns(terms, wide(x) ? part : stage(staged, part), w, columns, scratch);
    for (int64_t row = 0; row < out.rows(); ++row) {
      for (const Span at : Vectors{out.columns()}) {
        Floats sum = Row{terms, row}.load(at);
        if (columns.begin > 0) sum = sum + Row{sums, row}.load(at);
        Row{sums, row}.store(at, sum);
        if (columns.end == w.columns) Row{out, row}.store(at, sum, write);
      }
    }
  }
}

}  // namespace

void VectorKernels::dequantize(Tensor out, QuantizedMatrix in) {
  ensure(activations(out) && has_shape(out, in.rows(), in.columns),
         "dequantize writes a whole matrix of float32 or bfloat16");
  workers_.for_each_row(out, [&](int64_t row) { unpack({out, row}, in, row, {0, in.columns}); });
}

void VectorKernels::quantized_gemm(Tensor out, Tensor x, QuantizedMatrix w, Write write) {
  ensure(activations(out, x) && has_shape(out, x.rows(), w.rows()) && x.columns() == w.columns,
         "quantized_gemm gets activations whose shapes agree");
  const int64_t threads = workers_.threads_for((x.rows() + patch_rows) * w.rows() * w.columns);
  for_each_rectangle(workers_, out, task, threads,
                     [&](Span tokens, Span outputs, ThreadBuffers scratch) {
                       multiply_task(out.slice(tokens).slice_columns(outputs), x.slice(tokens),
                                     w.slice(outputs), write, scratch);
                     });
}

}  // namespace longtune::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
