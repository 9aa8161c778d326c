#pragma once

#include <functional>
#include <map>

#include "train/host_step.h"
#include "train/moment_layout.h"

namespace longtune {

// The mean and the square, as torch.optim calls them.
inline constexpr std::array<std::string_view, 2> moment_names{"exp_avg", "exp_avg_sq"};

// The moments of a rank's shards of one bank's trained weights.
class BankMoments {
 public:
  // `layout_of(stage)` is asked once for each kind of stage.
  BankMoments(Device& device, WeightBank& bank, const Architecture& model, OptimizerKind optimizer,
              const std::function<StageMoments(int64_t)>& layout_of);

  // As the bank's, but with adamw_8bit the embedding and the head differ.
  int64_t kind_of(int64_t stage) const { return kinds_[stage]; }
  const std::vector<MomentChunk>& chunks_of(int64_t stage) const { return layout_of(stage).chunks; }

  // The wide ones, with their names. Those that the optimizer does not keep are empty.
  // With any optimizer but adamw_8bit, a value has the same row in them as in the bank's stores.
  std::array<std::pair<std::string_view, Store*>, 2> named() {
    return {{{moment_names[0], &mean_}, {moment_names[1], &square_}}};
  }
  // Has the moments, with their scales and peaks if they have any.
  TrainedValues at_home(int64_t stage, const MomentChunk& chunk);

  // Makes all 8-bit moments zero, whatever their codes.
  void clear_scales();
  // Finds the next scales of the blocks that ranks share, and leaves them in the chunks' peaks. All
  // ranks call this together, before the update. `maps` are the dynamic maps, on the device.
  void share_peaks(const OptimizerStep& update, Tensor maps, const Group& tensor_ranks);

 private:
  const StageMoments& layout_of(int64_t stage) const { return layouts_.at(kind_of(stage)); }
  std::vector<MomentRows> find_starts() const;
  Store::Spec spec_of(std::string_view name, int64_t MomentRows::*rows, bool needed = true) const;
  void find_own_peaks(Tensor peaks, int64_t stage, const OptimizerStep& update, Tensor maps);

  Device& device_;
  WeightBank& bank_;
  std::vector<int64_t> kinds_;
  std::map<int64_t, StageMoments> layouts_;  // for each kind of stage
  std::vector<MomentRows> starts_;           // of each stage in the stores, and then their ends
  Store mean_;
  Store square_;
  Store mean_codes_;
  Store square_codes_;
  Store scales_;
  Store peaks_;
};

}  // namespace longtune
