#include "doctor/link_test.h"

#include <chrono>

#include "parallel/group.h"
#include "parallel/host_collectives.h"

namespace longtune {
namespace {

// The test tensor holds small integers, so its sums are exact and can be compared for equality.
class LinkTrial {
 public:
  explicit LinkTrial(Device& device)
      : device_(device),
        all_(Groups{{.tensor = device.network().rank().count}, device.network().rank().index}
                 .tensor),
        own_(take("own")),
        other_(take("received")) {}

  LinkSpeeds run() {
    const Group& all = all_;
    const auto pass_on = [&] {
      device_.network().run(
          {{{all.rank_of(all.onward(1)), own_}}, {{all.rank_of(all.onward(-1)), other_}}});
    };
    const auto sum = [&] {
      device_.kernels().convert(other_, own_);
      sum_over(device_, all, other_, other_.size());
    };
    device_.upload(own_, Tensor::on_host(pattern(all.index + 1).data(), DType::float32, 1, values));
    return {measure("ring exchange", pass_on, all.onward(-1) + 1),
            measure("all-reduce", sum, all.size * (all.size + 1) / 2)};
  }

 private:
  static constexpr int64_t values = 1 << 22;
  static constexpr int rounds = 4;

  Tensor take(std::string_view name) const {
    return device_.arena(Space::device).take(Part::transfers, name, DType::float32, 1, values);
  }

  static std::vector<float> pattern(int64_t factor) {
    std::vector<float> made(values);
    for (int64_t at = 0; at < values; ++at) made[at] = static_cast<float>(factor * (at % 3 - 1));
    return made;
  }

  // The first round sets up the connections, so it is not timed.
  double measure(std::string_view what, const std::function<void()>& round, int64_t factor) {
    round();
    if (!device_.holds_data()) return 0;
    device_.finish();
    const auto began = std::chrono::steady_clock::now();
    for (int count = 0; count < rounds; ++count) round();
    device_.finish();
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - began;

    std::vector<float> found(values);
    device_.download(Tensor::on_host(found.data(), DType::float32, 1, values), other_);
    if (found != pattern(factor))
      fail(Failure::machine, "Rank {} got wrong values from the {}.", all_.index, what);
    return std::ranges::min(HostCollectives{device_.network()}.share(
        rounds * static_cast<double>(own_.bytes()) / taken.count()));
  }

  Device& device_;
  Group all_;
  Tensor own_;
  Tensor other_;
};

}  // namespace

LinkSpeeds test_links(Backend& backend, Network& network) {
  Rehearsal rehearsal{backend.traits(), network.rank()};
  Device counting{rehearsal, {}, rehearsal};
  LinkTrial{counting}.run();
  Device device{backend, counting.peak().bytes(), network};
  return LinkTrial{device}.run();
}

}  // namespace longtune
