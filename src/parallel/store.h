#pragma once

#include <string_view>
#include <vector>

#include "backend/device.h"
#include "core/layout.h"

namespace longtune {

enum class Access {
  read,
  write,   // the old contents are not fetched
  update,  // read and write
};

// Rows of a store, with those that will be asked for after them (empty if none will).
struct Piece {
  Span rows;
  Span next;
  int64_t fold = 1;  // so many rows of the store make one row of the lease
};

// The owner of the slots that leases use.
class Lender {
 public:
  Lender() = default;
  Lender(const Lender&) = delete;
  Lender& operator=(const Lender&) = delete;
  virtual ~Lender() = default;

  // `completed` is false if an exception ended the lease.
  virtual void release(size_t slot, bool completed) = 0;
};

// What a store hands out. It must become a Lease at once, and is no Tensor itself, so that
// `const Tensor t = store.read(tile);`, which would dangle when offloaded, does not compile. Write
// `const Lease t = store.read(tile);`, or `Lease{store.read(tile)}` as the argument of one call.
class [[nodiscard]] PendingLease {
 public:
  explicit PendingLease(Tensor view = {}, Lender* lender = nullptr, size_t slot = 0)
      : view_(view), lender_(lender), slot_(slot) {}
  PendingLease(const PendingLease&) = delete;
  PendingLease& operator=(const PendingLease&) = delete;

 private:
  friend class Lease;

  Tensor view_;
  Lender* lender_;
  size_t slot_;
};

// A piece of a store, which is on the device for as long as the lease lasts.
class Lease : public Tensor {
 public:
  Lease() = default;
  // NOLINTNEXTLINE(google-explicit-constructor): the one use of a pending lease
  Lease(PendingLease&& pending)
      : Tensor(pending.view_), lender_(pending.lender_), slot_(pending.slot_) {}
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  // Starts to copy what was written back to its home.
  ~Lease() noexcept(false);

 private:
  Lender* lender_ = nullptr;
  size_t slot_ = 0;
};

// A long-lived matrix with a home, which kernels reach only piece by piece. If its home is the
// device, a lease is a view. If it is offloaded, a lease is a copy in a fixed slot on the device,
// which is prefetched while the piece before it is in use.
class Store final : private Lender {
 public:
  struct Spec {
    std::string_view name;
    Part part;
    Home home;
    DType dtype;
    int64_t rows;
    int64_t columns;
    int64_t piece_rows;         // of the largest piece
    int slots = 2;              // the piece in use, and the next
    int64_t resident_rows = 0;  // the last rows, never offloaded; no piece spans their start
  };

  Store(Device& device, const Spec& spec);

  DType dtype() const { return home_.dtype(); }
  bool empty() const { return home_.empty() && resident_.empty(); }

  // An empty store gives empty leases.
  PendingLease acquire(Piece piece, Access access);

  // A view of the rows at their home, for loading and saving. Call `Device::finish` before the host
  // touches rows that were leased, as `Device::upload` and `Device::download` do.
  Tensor at_home(Span rows);

 private:
  struct Slot {
    enum class State { free, fetched_ahead, read, written };

    Tensor buffer;
    State state = State::free;
    Span rows;
    Event last_copy;
    int64_t last_use = 0;
  };

  Tensor place_of(Span rows) const;
  Slot* find(Slot::State state, Span rows);
  Slot* oldest(Slot::State state);
  void fetch(Slot& slot, Span rows);
  void fetch_ahead(Span rows);
  void forget_fetched(Span rows);
  void release(size_t index, bool completed) override;

  Device& device_;
  Tensor home_;
  Tensor resident_;
  std::vector<Slot> slots_;
  int64_t uses_ = 0;
};

}  // namespace longtune
