#include "plan/machine.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>

namespace longtune {
namespace {

// A stand-in for the root of a machine that has 1,024,000 bytes available.
class Machine : public testing::Test {
 protected:
  void SetUp() override { write("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable: 1000 kB\n"); }
  void TearDown() override { std::filesystem::remove_all(root_); }

  void write(const std::string& file, const std::string& text) const {
    std::filesystem::create_directories((root_ / file).parent_path());
    std::ofstream{root_ / file} << text;
  }

  Path root_ = Path{testing::TempDir()} / ("longtune-machine-" + std::to_string(getpid()));
};

TEST_F(Machine, HasWhatIsAvailableWithoutALimit) {
  write("proc/self/cgroup", "0::/job\n");
  write("sys/fs/cgroup/job/memory.max", "max\n");
  write("sys/fs/cgroup/job/cpu.max", "max 100000\n");
  EXPECT_EQ(free_memory_bytes(root_), 1024000);
  EXPECT_EQ(usable_threads(root_), usable_threads(root_ / "nowhere"));
}

TEST_F(Machine, KeepsWithinTheLimitsOfAGroupAboveItsOwn) {
  write("proc/self/cgroup", "0::/job/step\n");
  write("sys/fs/cgroup/job/step/memory.max", "max\n");
  write("sys/fs/cgroup/job/memory.max", "5000\n");
  write("sys/fs/cgroup/job/memory.current", "3000\n");
  write("sys/fs/cgroup/job/memory.stat", "anon 2000\ninactive_file 700\nactive_file 300\n");
  write("sys/fs/cgroup/job/cpu.max", "50000 100000\n");
  EXPECT_EQ(free_memory_bytes(root_), 3000);
  EXPECT_EQ(usable_threads(root_), 1);
}

TEST_F(Machine, KeepsWithinAVersionOneContainerThatHidesItsPath) {
  write("proc/self/cgroup", "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "8000\n");
  write("sys/fs/cgroup/memory/memory.usage_in_bytes", "1000\n");
  write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "100000\n");
  write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(free_memory_bytes(root_), 7000);
  EXPECT_EQ(usable_threads(root_), 1);
}

}  // namespace
}  // namespace longtune
