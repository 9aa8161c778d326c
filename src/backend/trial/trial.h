#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "backend/backend.h"
#include "backend/trial/tolerance.h"

namespace longtune {

struct Extent {
  int64_t rows = 0;
  int64_t columns = 0;
};

// What a tensor holds at a row and column.
using Values = std::function<double(int64_t, int64_t)>;

Values constant(double value);

// `value` as a tensor of that type holds it.
double stored_as(DType dtype, double value);

// One run of a test case on one back end. It makes the case's tensors, each framed by guard values,
// and every trial of a case starts from the same numbers.
class Trial {
 public:
  enum class Form {
    reference,  // floating-point tensors are float64, holding what their own type would
    contiguous,
    strided,  // and aligned to no vector
  };

  // A tensor after the run.
  struct Result {
    DType dtype;
    Extent shape;
    Sum sum;
    std::vector<double> values;
    bool guards_intact = true;
  };

  Trial(Backend& backend, Form form) : backend_(backend), form_(form) {}

  Kernels& kernels() { return backend_.kernels(); }
  Traits traits() const { return backend_.traits(); }

  // Chooses the sum that a tolerance follows from. The self-test asks for a GPU's.
  Sum bound(Sum tight, Sum on_gpu = in_any_order) const { return gpu_bounds_ ? on_gpu : tight; }
  void use_gpu_bounds() { gpu_bounds_ = true; }

  // Uniform values, different at each call.
  Values random(double low = -1, double high = 1);

  // Kernels must leave it as it is. Without `values` it holds `random()`.
  Tensor input(DType dtype, Extent shape, const Values& values = {});
  // int32 [rows, 1].
  Tensor indices(int64_t rows, const std::function<int64_t(int64_t)>& index);
  // Starts as NaN.
  Tensor output(DType dtype, Extent shape, Sum sum);
  // Both read and written. Without `values` it starts as `random()`.
  Tensor updated(DType dtype, Extent shape, Sum sum, const Values& values = {});
  // Whichever of the two `write` calls for.
  Tensor destination(DType dtype, Extent shape, Sum sum, Write write);

  // Float32 [1, values], full of NaN and aligned as in an arena. Its size depends on the back end,
  // so only its guards become results.
  Tensor scratch(int64_t values);

  size_t tensor_count() const { return buffers_.size(); }
  // In the order in which the tensors were made.
  std::vector<Result> results();

 private:
  struct Buffer {
    DType dtype;
    Sum sum;
    double guard;
    Span rows;
    Span columns;
    Memory host_memory;
    Memory device_memory;
    Tensor host;
    Tensor device;

    bool inside(int64_t row, int64_t column) const;
  };

  Tensor make(DType dtype, Extent shape, Sum sum, const Values& values, double guard);
  static Result read(const Buffer& buffer);

  Backend& backend_;
  Form form_;
  bool gpu_bounds_ = false;
  uint64_t draws_ = 0;
  std::vector<Buffer> buffers_;
  std::vector<Memory> scratch_;
  std::vector<std::pair<Tensor, Tensor>>
      scratch_guards_;  // each after the result that will show it
};

using Case = std::function<void(Trial&)>;
using Results = std::vector<Trial::Result>;

Results run_case(Backend& backend, Trial::Form form, const Case& run);

// The first value outside its tolerance of the reference's, or the first guard overwritten. Empty
// if there is none.
std::string first_fault(const Results& results, const Results& reference);

// Gives a back end's kernels their workspace, full of NaN, for as long as the result lives.
Memory lend_workspace(Backend& backend);

}  // namespace longtune
