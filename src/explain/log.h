#pragma once

#include "explain/log_excerpt.h"
#include "explain/log_settings.h"
#include "explain/memory_message.h"
#include "explain/other_error.h"
#include "explain/traceback.h"

namespace longtune::logs {

// What an error's words say, before any reasoning.
enum class Symptom {
  allocator_full,  // PyTorch's allocator, which gives figures
  driver_full,     // CUDA or one of its libraries, which give none
  no_such_device,
  shared_device,
  busy_device,
  no_peer_access,
  peer_transport,
  first_collective_hung,
  collective_hung,
  rank_missing,  // when the ranks first meet
  shared_memory_full,
  bus_error,
  host_full,
  killed,
  cancelled
};

// When one rank fails, the others hang, lose their links and are killed. The lower is the earlier,
// and 0 follows from no other error.
int place_in_the_chain(Symptom symptom);

struct Event {
  Symptom symptom;
  std::string_view phrase;  // the table's words, never the log's
  Traceback traceback;
  MemoryMessage memory;
  std::string refusal;  // the system's reason for giving no shared memory, unless that is room
};

// The last run of a log that failed.
struct Log {
  Settings settings;
  std::vector<Event> events;  // the last few of each symptom, rank by rank
  OtherError other;
  int64_t ranks_seen = 1;
  bool was_outlived = false;  // A loss was printed after some of the events.
};

// Takes any bytes, and any number of them.
Log read_log(const Source& source);

}  // namespace longtune::logs
