#pragma once

#include "backend/kernels.h"

namespace longtune {

// Where one quantity lies in a projection's output, which may hold several head by head: at the
// same `part` of each of the equal `runs` that its `columns` are made of.
struct Interleaved {
  Span columns;
  int64_t runs = 1;
  Span part = {0, columns.size()};

  // out = those columns of `all`, side by side.
  void take(Kernels& kernels, Tensor out, Tensor all) const {
    kernels.convert_runs(out, {0, part.size()}, all.slice_columns(columns), part, runs);
  }
  void put(Kernels& kernels, Tensor all, Tensor in) const {
    kernels.convert_runs(all.slice_columns(columns), part, in, {0, part.size()}, runs);
  }
};

}  // namespace longtune
