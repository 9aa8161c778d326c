#include "kernels/kernel_test.h"

namespace longtune {
namespace {

constexpr std::array orientations{Transposed::neither, Transposed::a, Transposed::b};

TEST_P(Kernel, GemmAtAwkwardSizes) {
  for (MatmulCase product : std::initializer_list<MatmulCase>{
           {1, 1, 1}, {1, 65, 63}, {63, 1, 64}, {65, 64, 1}, {64, 63, 65}, {65, 8, 63}}) {
    for (const Transposed which : orientations) {
      for (const Write write : writes) {
        product.transposed = which;
        product.write = write;
        check(product);
      }
    }
  }
}

TEST_P(Kernel, GemmAcrossCacheBlocks) {
  for (MatmulCase product : std::initializer_list<MatmulCase>{
           {1103, 19, 33}, {7, 4201, 9}, {13, 35, 1301}, {151, 275, 290}}) {
    for (const Transposed which : orientations) {
      product.transposed = which;
      check(product);
    }
  }
}

TEST_P(Kernel, GemmOfAFewRowsByAWeight) {
  for (const int64_t rows : {1, 2, 7, 24, 25}) {
    for (const DType weight : weight_types) {
      for (const DType a : activation_types) {
        check(MatmulCase{rows, 197, 131, Transposed::b, Write::add, a, a, weight});
      }
    }
  }
}

TEST_P(Kernel, GemmMixesTypes) {
  for (const Transposed which : orientations) {
    for (const DType out : activation_types) {
      for (const DType a : weight_types) {
        for (const DType b : weight_types)
          check(MatmulCase{29, 35, 21, which, Write::add, out, a, b});
      }
    }
  }
}

TEST_P(Kernel, GemmRoundsALongSumOnce) {
  for (const Transposed which : orientations) {
    for (const int64_t rows : {13, 25}) {
      for (const Write write : writes)
        check(MatmulCase{rows, 35, 1301, which, write, DType::bfloat16});
    }
  }
}

TEST_P(Kernel, GemmScalesWhatItAssigns) {
  check([](Trial& trial) {
    const Tensor out = trial.output(wide, {7, 17}, random_walk(5));
    const Tensor a = trial.input(wide, {7, 5});
    trial.kernels().gemm(out, a, trial.input(wide, {5, 17}), Write::assign, 2.5);
  });
}

}  // namespace
}  // namespace longtune
