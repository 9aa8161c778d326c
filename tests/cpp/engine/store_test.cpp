#include "parallel/store.h"

#include <gtest/gtest.h>

#include <cmath>

#include "backend/cpu/cpu_backend.h"
#include "engine/deferring.h"
#include "engine/draws.h"
#include "longtune/error.h"

namespace longtune {
namespace {

// Only a Lease can keep a piece on the device, so nothing else may be made from what a store gives.
using Acquired = decltype(std::declval<Store>().acquire({}, Access::read));
static_assert(!std::is_constructible_v<Tensor, Acquired>);
static_assert(std::is_convertible_v<Acquired, Lease> && std::is_convertible_v<Lease&, Tensor>);

class DeferredCopies : public testing::Test {
 protected:
  std::unique_ptr<Backend> cpu_ = make_cpu_backend(1);
  Deferring backend_{*cpu_};
  Device device_{backend_, {8 << 20, 8 << 20}};
};

TEST_F(DeferredCopies, ArriveOnlyAtTheirWait) {
  const Tensor to = device_.arena(Space::device).take(Part::scratch, "to", DType::float32, 1, 1);
  const Tensor from = device_.arena(Space::host).take(Part::scratch, "from", DType::float32, 1, 1);
  *to.data<float>() = 1;
  *from.data<float>() = 2;
  const Event event = backend_.copy(to, from);
  EXPECT_TRUE(std::isnan(*to.data<float>()));
  backend_.wait(event);
  EXPECT_EQ(*to.data<float>(), 2);
}

TEST_F(DeferredCopies, FindNanWhereAScopeEndedTooSoon) {
  const Tensor to = device_.arena(Space::host).take(Part::scratch, "to", DType::float32, 1, 1);
  {
    Scope scope{device_.arena(Space::device)};
    const Tensor from = scope.take("from", DType::float32, 1, 1);
    *from.data<float>() = 2;
    static_cast<void>(backend_.copy(to, from));
  }
  backend_.finish();
  EXPECT_TRUE(std::isnan(*to.data<float>()));
}

// Overlapping pieces, and hints about the next one that are mostly wrong.
TEST_F(DeferredCopies, NeverMakeAStoreHandOutStaleRows) {
  constexpr int64_t rows = 12;
  Store store{device_, {"store", Part::weights, Home::host, DType::float32, rows, 1, 4}};
  std::vector<float> expected(rows);
  device_.upload(store.at_home({0, rows}),
                 Tensor::on_host(expected.data(), DType::float32, rows, 1));
  Draws draws;
  const auto some_rows = [&] {
    return Span{0, 2 + 2 * draws.below(2)}.shifted(2 * draws.below(5));
  };

  Span next = some_rows();
  for (int turn = 1; turn < 3000; ++turn) {
    const Span now = draws.below(2) == 0 ? next : some_rows();
    next = some_rows();
    const auto access = static_cast<Access>(draws.below(3));
    const Lease lease = store.acquire({now, next}, access);
    for (int64_t row = 0; row < now.size(); ++row) {
      float& known = expected[static_cast<size_t>(now.begin + row)];
      ASSERT_TRUE(access == Access::write || *lease.row<float>(row) == known) << "turn " << turn;
      if (access != Access::read) *lease.row<float>(row) = known = static_cast<float>(turn);
    }
  }
}

TEST(Arena, CountsItsPeakAndRefusesToGrow) {
  Arena arena{{Space::device, Arena::alignment, 4 * Arena::alignment, {}, {}}};
  arena.take(Part::weights, "lasting", DType::byte, 1, 1);
  {
    Scope scope{arena};
    scope.take("scratch", DType::byte, 2, Arena::alignment);
    EXPECT_THROW(scope.take("more", DType::byte, 2, Arena::alignment), Error);
    EXPECT_THROW(arena.take(Part::weights, "late", DType::byte, 1, 1), Error);
    const Scope inner{arena};
    EXPECT_THROW(scope.take("outer", DType::byte, 1, 1), Error);
  }
  EXPECT_EQ(arena.peak().bytes(), 3 * Arena::alignment);
  EXPECT_EQ(arena.peak().parts.at(static_cast<size_t>(Part::scratch)), 2 * Arena::alignment);
}

}  // namespace
}  // namespace longtune
