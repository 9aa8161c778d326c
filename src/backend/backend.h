#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "backend/kernels.h"
#include "core/arena.h"

namespace longtune {

class Rehearsal;

// Names a copy that was started. The default names none.
struct Event {
  int64_t number = 0;
};

// What a rehearsal must know of the back end that it stands for.
struct Traits {
  // Device memory that the kernels work in, whatever their arguments.
  int64_t workspace_bytes = 0;
  // Whether gemm takes a weight whose type differs from the other factor's.
  bool mixes_types = false;
  // Whether row kernels are PyTorch's operators, and which attention is. These allocate.
  bool plain_row_kernels = false;
  enum class Attention { own, plain, flash } attention = Attention::own;
};

inline constexpr Traits cuda_traits{.workspace_bytes = (1 << 20) + 512,
                                    .attention = Traits::Attention::flash};

// A GPU, as it is after a warm-up.
struct Card {
  std::string name;
  int capability = 0;    // 86 for sm86
  std::string software;  // the driver, PyTorch and our kernels: all that a self-test vouches for
  int64_t total_bytes = 0;
  int64_t free_bytes = 0;
  int64_t library_bytes = 0;  // what the warm-up took, beyond the context
};

// A device: its memory, copies to and from it, and its kernels.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  virtual Traits traits() const = 0;

  // Memory that is really there: every page has been touched. Aligned as an arena needs.
  virtual Memory allocate(Space space, int64_t bytes) = 0;

  // Lends the kernels `traits().workspace_bytes` of device memory, before the first one is called.
  virtual void set_workspace(Tensor /*bytes*/) {}

  virtual Kernels& kernels() = 0;

  // Starts a copy between contiguous tensors of one type and size. It runs after all kernels and
  // copies that came before it. Until its event is waited for, `from` must not be written, and `to`
  // neither read nor written, by anything but a later copy.
  [[nodiscard]] virtual Event copy(Tensor to, Tensor from) = 0;

  // Has the host run a task as if it were a copy: in order, and apart from the caller's thread. The
  // task neither throws nor calls this back end.
  [[nodiscard]] virtual Event run_on_host(std::function<void()> task) = 0;

  // Makes later kernels run after that copy. The host may go on at once.
  virtual void wait(Event event) = 0;

  // Blocks the host until every kernel and copy is done.
  virtual void finish() = 0;

  // None for a processor. It waits for the device.
  virtual std::optional<Card> card() { return {}; }

  // Takes, once and for all, the device memory that libraries allocate their temporaries from.
  virtual void reserve_temporaries(int64_t /*bytes*/) {}

  // Runs the kernel of this name in its plain form from now on. False if it did already.
  virtual bool stop_fusing(std::string_view /*kernel*/) { return false; }

  // Null for a back end that holds data.
  virtual Rehearsal* rehearsal() { return nullptr; }
};

}  // namespace longtune
