#include <bit>
#include <cmath>

#include "kernels/kernel_test.h"

namespace longtune {
namespace {

// Calls `visit(shape, type, other_type)` for every awkward shape and pair of types.
template <typename Types, typename Visit>
void for_each_variant(const Types& other_types, Visit visit) {
  for (const Extent shape : awkward_shapes) {
    for (const DType dtype : activation_types) {
      for (const DType other : other_types) visit(shape, dtype, other);
    }
  }
}

TEST_P(Kernel, Fill) {
  for (const Extent shape : awkward_shapes) {
    for (const DType dtype : activation_types) {
      for (const double value : {0.0, 0.7, -HUGE_VAL}) {
        check(
            [&](Trial& trial) { trial.kernels().fill(trial.output(dtype, shape, exact), value); });
      }
    }
  }
}

TEST_P(Kernel, Convert) {
  for_each_variant(weight_types, [&](Extent shape, DType to, DType from) {
    check([&](Trial& trial) {
      const Tensor out = trial.output(to, shape, exact);
      trial.kernels().convert(out, trial.input(from, shape));
    });
  });
}

TEST_P(Kernel, ConvertRoundsToNearestEven) {
  // Ties below an even and an odd neighbour, values next to them, a carry into the exponent, one
  // into infinity, and a NaN that a carry would turn into zero.
  static constexpr std::array<uint32_t, 9> bits{0x3F808000, 0x3F818000, 0xBF808000,
                                                0x3F807FFF, 0x3F808001, 0x3FFF8000,
                                                0x7F7FFFFF, 0xFF800000, 0x7FFFFFFF};
  check([](Trial& trial) {
    const Tensor out = trial.output(DType::bfloat16, {2, 67}, exact);
    trial.kernels().convert(out, trial.input(wide, {2, 67}, [](int64_t row, int64_t column) {
      return std::bit_cast<float>(bits.at((row + column) % bits.size()));
    }));
  });
}

TEST_P(Kernel, ConvertKeepsSubnormalFloat16) {
  check([](Trial& trial) {
    const Tensor out = trial.output(wide, {2, 67}, exact);
    trial.kernels().convert(out, trial.input(DType::float16, {2, 67}, trial.random(-1e-4, 1e-4)));
  });
}

TEST_P(Kernel, AddBias) {
  for_each_variant(weight_types, [&](Extent shape, DType dtype, DType bias) {
    check([&](Trial& trial) {
      const Tensor out = trial.updated(dtype, shape, formula);
      trial.kernels().add_bias(out, trial.input(bias, {1, shape.columns}));
    });
  });
}

TEST_P(Kernel, ScaleRows) {
  for (const Extent shape : awkward_shapes) {
    for (const DType dtype : activation_types) {
      check([&](Trial& trial) {
        const Tensor out = trial.updated(dtype, shape, formula);
        trial.kernels().scale_rows(out, trial.input(DType::float32, {shape.rows, 1}));
      });
    }
  }
}

TEST_P(Kernel, AddColumnSums) {
  for (const Extent shape : awkward_shapes) {
    for (const DType dtype : activation_types) {
      check([&](Trial& trial) {
        const Tensor sums = trial.updated(wide, {1, shape.columns}, random_walk(shape.rows));
        trial.kernels().add_column_sums(sums, trial.input(dtype, shape));
      });
    }
  }
}

TEST_P(Kernel, AddSquares) {
  for (const Extent shape : awkward_shapes) {
    check([&](Trial& trial) {
      const int64_t size = shape.rows * shape.columns;
      const Tensor total = trial.updated(wide, {1, 1}, {.terms = size});
      const Tensor in = trial.input(wide, {1, size});
      trial.kernels().add_squares(total, in.reshaped(shape.rows, shape.columns));
    });
  }
}

TEST_P(Kernel, GatherRows) {
  for_each_variant(weight_types, [&](Extent shape, DType dtype, DType table_type) {
    check([&](Trial& trial) {
      const Tensor out = trial.output(dtype, shape, exact);
      const Tensor table = trial.input(table_type, {11, shape.columns});
      const Tensor indices = trial.indices(shape.rows, [](int64_t i) { return (7 * i + 10) % 11; });
      trial.kernels().gather_rows(out, table, indices);
    });
  });
}

TEST_P(Kernel, ScatterAddRows) {
  for_each_variant(activation_types, [&](Extent shape, DType dtype, DType table_type) {
    const int64_t rows = table_type == wide ? 11 : 71;  // Only a wide table's indices may repeat.
    for (const int32_t skipped : {-1, 3}) {
      check([&](Trial& trial) {
        const Tensor table = trial.updated(table_type, {rows, shape.columns}, random_walk(8));
        const Tensor in = trial.input(dtype, shape);
        const Tensor indices = trial.indices(
            shape.rows, [&](int64_t i) { return i % 5 == 2 ? skipped : 7 * i % rows; });
        trial.kernels().scatter_add_rows(table, in, indices, skipped);
      });
    }
  });
}

// Rows of `runs` runs of `width`.
struct Norm {
  int64_t rows;
  int64_t runs;
  int64_t width;

  Extent shape() const { return {rows, runs * width}; }
};

constexpr std::array<Norm, 6> norms{
    {{1, 1, 1}, {65, 1, 63}, {3, 1, 65}, {63, 3, 6}, {5, 2, 64}, {67, 1, 521}}};
constexpr double epsilon = 0.01;  // large enough to matter

TEST_P(Kernel, RmsNorm) {
  for (const Norm& norm : norms) {
    for (const DType dtype : activation_types) {
      for (const DType weight : weight_types) {
        check([&](Trial& trial) {
          const Tensor out = trial.output(dtype, norm.shape(), {.terms = norm.width});
          const Tensor x = trial.input(weight == wide ? wide : DType::bfloat16, norm.shape());
          trial.kernels().rms_norm(out, x, trial.input(weight, {1, norm.width}), epsilon);
        });
      }
    }
  }
}

TEST_P(Kernel, RmsNormBackward) {
  for (const Norm& norm : norms) {
    for (const Write write : writes) {
      for (const DType weight : weight_types) {
        check([&](Trial& trial) {
          const DType gradient = weight == DType::bfloat16 ? weight : wide;
          const Tensor d_x = trial.destination(gradient, norm.shape(), {norm.width, 2}, write);
          const Tensor d_weight =
              trial.updated(wide, {1, norm.width}, random_walk(norm.rows * norm.runs));
          const Tensor d_out = trial.input(gradient, norm.shape());
          const Tensor x = trial.input(weight == wide ? wide : DType::bfloat16, norm.shape());
          trial.kernels().rms_norm_backward(d_x, d_weight, d_out, x,
                                            trial.input(weight, {1, norm.width}), epsilon, write);
        });
      }
    }
  }
}

TEST_P(Kernel, RmsNormBackwardInPlace) {
  for (const Norm& norm : norms) {
    for (const DType dtype : activation_types) {
      for (const bool frozen : {false, true}) {
        check([&](Trial& trial) {
          const Tensor d_x = trial.updated(dtype, norm.shape(), {norm.width, 2});
          const Tensor d_weight =
              frozen ? Tensor{}
                     : trial.updated(wide, {1, norm.width}, random_walk(norm.rows * norm.runs));
          const Tensor x = trial.input(dtype, norm.shape());
          trial.kernels().rms_norm_backward(
              d_x, d_weight, d_x, x, trial.input(wide, {1, norm.width}), epsilon, Write::assign);
        });
      }
    }
  }
}

TEST_P(Kernel, RotaryTableIsExactAtAnyPosition) {
  for (const int64_t head_dim : {2, 6, 64, 80, 128}) {
    for (const int64_t first : {0, 1'000'000, INT32_MAX - 65}) {
      check([&](Trial& trial) {
        const Tensor table = trial.output(wide, {65, head_dim}, formula);
        const Tensor positions = trial.indices(65, [&](int64_t i) { return first + i; });
        const Tensor frequencies =
            trial.input(DType::float64, {1, head_dim / 2}, [&](int64_t /*row*/, int64_t i) {
              return std::pow(5e5, -2 * static_cast<double>(i) / static_cast<double>(head_dim));
            });
        trial.kernels().rotary_table(table, positions, frequencies, 1.25);
      });
    }
  }
}

TEST_P(Kernel, Rotate) {
  for (const int64_t head_dim : {2, 6, 64, 80, 130}) {
    for (const DType dtype : activation_types) {
      for (const Direction direction : {Direction::forward, Direction::backward}) {
        check([&](Trial& trial) {
          const Extent shape{65, 3 * head_dim};
          const Tensor table = trial.input(wide, {shape.rows, head_dim});
          const Tensor out = trial.output(dtype, shape, formula);
          trial.kernels().rotate(out, trial.input(wide, shape), table, direction);
          const Tensor in_place = trial.updated(dtype, shape, formula);
          trial.kernels().rotate(in_place, in_place, table, direction);
        });
      }
    }
  }
}

TEST_P(Kernel, Swiglu) {
  for_each_variant(activation_types, [&](Extent shape, DType dtype, DType in_type) {
    check([&](Trial& trial) {
      const Extent both{shape.rows, 2 * shape.columns};
      const Tensor gate_up = trial.input(in_type, both, trial.random(-4, 4));
      trial.kernels().swiglu(trial.output(dtype, shape, formula), gate_up);
      const Tensor d_gate_up = trial.output(dtype, both, formula);
      trial.kernels().swiglu_backward(d_gate_up, trial.input(dtype, shape), gate_up);
    });
  });
}

TEST_P(Kernel, SwigluSaturates) {
  check([](Trial& trial) {
    const Values up = trial.random();
    const Tensor gate_up = trial.input(wide, {8, 34}, [&](int64_t row, int64_t column) {
      constexpr std::array gates{-1e30, -1e4, -110.0, -88.0, 88.0, 110.0, 1e4, 1e30};
      return column < 17 ? gates.at(row) : up(row, column);
    });
    trial.kernels().swiglu(trial.output(wide, {8, 17}, formula), gate_up);
    const Tensor d_gate_up = trial.output(wide, {8, 34}, formula);
    trial.kernels().swiglu_backward(d_gate_up, trial.input(wide, {8, 17}), gate_up);
  });
}

int64_t sample_of(int64_t row) { return row / 5 * 100'003; }
int64_t position_of(int64_t row) { return 1'000'000 + row % 5; }

TEST_P(Kernel, Dropout) {
  for_each_variant(activation_types, [&](Extent shape, DType dtype, DType in_type) {
    for (const Write write : writes) {
      check([&](Trial& trial) {
        const Tensor out = trial.destination(dtype, shape, formula, write);
        const Tensor in = trial.input(in_type, shape);
        const Tensor samples = trial.indices(shape.rows, sample_of);
        const Tensor positions = trial.indices(shape.rows, position_of);
        trial.kernels().dropout(out, in, samples, positions, {0.1, 0xDEADBEEF}, write);
      });
    }
  });
}

TEST_P(Kernel, DropoutFollowsItsDefinition) {
  for (const double probability : {0.0, 0.5, 0.875}) {
    const Dropout dropout{probability, 0xC0FFEE42};
    const Extent shape{67, 131};
    const auto results = run_on_subject([&](Trial& trial) {
      const Tensor out = trial.output(wide, shape, exact);
      const Tensor in = trial.input(wide, shape, constant(1 - probability));
      const Tensor samples = trial.indices(shape.rows, sample_of);
      const Tensor positions = trial.indices(shape.rows, position_of);
      trial.kernels().dropout(out, in, samples, positions, dropout, Write::assign);
    });
    std::vector<double> kept;
    for (int64_t row = 0; row < shape.rows; ++row) {
      const uint32_t key = dropout.token_key(sample_of(row), position_of(row));
      for (uint32_t column = 0; column < shape.columns; ++column) {
        kept.push_back(dropout.keeps(key, column) ? 1 : 0);
      }
    }
    EXPECT_EQ(results.front().values, kept);
  }
}

}  // namespace
}  // namespace longtune
