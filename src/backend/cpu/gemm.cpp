#define HWY_TARGET_INCLUDE "backend/cpu/gemm.cpp"
#include "backend/cpu/each_target.h"

#include <algorithm>
#include <limits>

#include "backend/cpu/blocks-inl.h"
#include "backend/cpu/checks.h"
#include "backend/cpu/vector_kernels-inl.h"

// A task computes one rectangle of the output, over the whole depth. The order of each value's sum
// therefore depends only on the depth, and on whether the product has few rows.
HWY_BEFORE_NAMESPACE();
namespace longtune::cpu::HWY_NAMESPACE {
namespace {

// A packed block of the right factor stays in the second-level cache, which is 1 MiB or more where
// there is AVX-512.
constexpr int64_t most_depth = 288;
constexpr int64_t most_narrow_columns = 288 / panel_width * panel_width;
constexpr int64_t most_wide_columns = HWY_TARGET == HWY_AVX3 ? 576 : most_narrow_columns;
// Rows of the left factor that are converted or gathered at a time.
constexpr int64_t staged_rows = 8 * patch_rows;
// Rows of a bfloat16 output whose float32 sums fit the workspace beside those two.
constexpr int64_t most_narrow_rows = 90 * patch_rows;
static_assert(std::max((most_depth + most_narrow_rows) * most_narrow_columns,
                       most_depth* most_wide_columns) +
                  staged_rows * most_depth <=
              ThreadBuffers::bytes / size_of(DType::float32));

struct Product {
  Tensor out;
  Factor a;
  Factor b;
  Write write;
  float scale;
};

Factor block_of(Factor factor, Span rows, Span columns) {
  if (factor.transposed) std::swap(rows, columns);
  factor.tensor = factor.tensor.slice(rows).slice_columns(columns);
  return factor;
}

bool is_read_in_place(const Factor& a) { return wide(a.tensor) && !a.transposed; }

struct Rectangle {
  int64_t rows = 0;
  int64_t columns = 0;
};

// The size of task that finishes the matmul soonest. Small tasks keep all threads busy, but each
// packs its own part of both factors.
Rectangle task_size(const Product& product, int64_t threads) {
  // What fetching a value of a factor costs, in multiply-adds.
  constexpr int64_t packing_cost = 16;
  const int64_t left_cost = is_read_in_place(product.a) ? packing_cost / 4 : packing_cost;
  const int64_t rows = product.out.rows();
  const int64_t columns = product.out.columns();
  const int64_t fewest_down = wide(product.out) ? 1 : divide_up(rows, most_narrow_rows);
  const int64_t most_columns = wide(product.out) ? most_wide_columns : most_narrow_columns;
  Rectangle best;
  int64_t least_time = std::numeric_limits<int64_t>::max();
  for (int64_t down = fewest_down; down < fewest_down + threads; ++down) {
    const int64_t across = round_up(down * divide_up(columns, most_columns), threads) / down;
    const Rectangle size{round_up(divide_up(rows, down), patch_rows),
                         round_up(divide_up(columns, across), panel_width)};
    const int64_t tasks = divide_up(rows, size.rows) * divide_up(columns, size.columns);
    const int64_t time =
        divide_up(tasks, threads) * (size.rows + packing_cost) * (size.columns + left_cost);
    if (time < least_time) {
      least_time = time;
      best = size;
    }
  }
  return best;
}

// The copy keeps its source's orientation, since a patch reads its left factor value by value
// anyway.
Factor staged(Tensor buffer, Factor left) {
  left.tensor = stage(buffer, left.tensor);
  return left;
}

void compute_wide(const Product& product, ThreadBuffers scratch) {
  const Tensor right_buffer =
      scratch.take(most_depth, round_up(product.out.columns(), panel_width));
  const Tensor left_buffer = scratch.take(staged_rows, most_depth);
  const Span rows{0, product.out.rows()};
  const Span depth{0, product.a.columns()};
  const int64_t depth_step = divide_up(depth.size(), divide_up(depth.size(), most_depth));
  const bool in_place = is_read_in_place(product.a);
  const int64_t row_step = in_place ? rows.size() : staged_rows;
  for (int64_t layer = 0; layer * depth_step < depth.size(); ++layer) {
    const Span terms = depth.part(layer, depth_step);
    const Panels right = pack(right_buffer, block_of(product.b, terms, {0, product.b.columns()}));
    for (int64_t band = 0; band * row_step < rows.size(); ++band) {
      const Span band_rows = rows.part(band, row_step);
      const Factor left = block_of(product.a, band_rows, terms);
      multiply(product.out.slice(band_rows), in_place ? left : staged(left_buffer, left), right,
               layer == 0 ? product.write : Write::add, product.scale);
    }
  }
}

void compute(Product product, ThreadBuffers scratch) {
  if (wide(product.out)) return compute_wide(product, scratch);
  const Tensor narrow = product.out;
  product.out = scratch.take(narrow.rows(), narrow.columns());
  if (product.write == Write::add) copy(product.out, narrow);
  compute_wide(product, scratch);
  copy(narrow, product.out);
}

// Decoding multiplies a few tokens by whole weights.
constexpr int64_t few_rows = 24;
constexpr int64_t columns_a_task = 96;

bool has_few_rows(const Product& product) {
  const Tensor& a = product.a.tensor;
  return product.b.transposed && a.rows() <= few_rows &&
         (wide(a) || a.size() * size_of(DType::float32) <= ThreadBuffers::bytes / 2);
}

void compute_few_rows(const Product& product, ThreadBuffers scratch) {
  const Tensor& out = product.out;
  Tensor a = product.a.tensor;
  if (!wide(a)) a = stage(scratch.take(a.rows(), a.columns()), a);
  const Tensor sums = scratch.take(out.rows(), out.columns());
  dot_rows(sums, a, product.b.tensor);
  for (int64_t row = 0; row < out.rows(); ++row) {
    for (const Span at : Vectors{out.columns()}) {
      Row{out, row}.store(at, splat(product.scale) * Row{sums, row}.load(at), product.write);
    }
  }
}

}  // namespace

void VectorKernels::gemm(Tensor out, Factor a, Factor b, Write write, double scale) {
  ensure(activations(out) && readable(a.tensor, b.tensor), "gemm gets floating-point types");
  ensure(has_shape(out, a.rows(), b.columns()) && a.columns() == b.rows(), "gemm's shapes agree");
  ensure(!out.empty() && a.columns() > 0, "gemm's factors are not empty");
  ensure(!a.transposed || !b.transposed, "at most one factor is transposed");
  const Product whole{out, a, b, write, static_cast<float>(scale)};
  const Span depth{0, a.columns()};
  // With few rows, the time goes into packing.
  const int64_t threads = workers_.threads_for((out.rows() + patch_rows) * b.tensor.size());
  const bool few = has_few_rows(whole);
  const Rectangle size = few ? Rectangle{out.rows(), columns_a_task} : task_size(whole, threads);
  const int64_t across = divide_up(out.columns(), size.columns);
  const int64_t tasks = divide_up(out.rows(), size.rows) * across;
  workers_.for_each_task(tasks, threads, [&](int64_t task, ThreadBuffers scratch) {
    const Span rows = Span{0, out.rows()}.part(task / across, size.rows);
    const Span columns = Span{0, out.columns()}.part(task % across, size.columns);
    const Product part{block_of(out, rows, columns).tensor, block_of(a, rows, depth),
                       block_of(b, depth, columns), write, whole.scale};
    if (few) return compute_few_rows(part, scratch);
    compute(part, scratch);
  });
}

}  // namespace longtune::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
