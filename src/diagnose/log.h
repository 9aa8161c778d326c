#pragma once

#include "diagnose/log_excerpt.h"
#include "diagnose/log_settings.h"
#include "diagnose/memory_message.h"
#include "diagnose/traceback.h"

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
  host_full,
  killed,
  cancelled
};

struct Event {
  Symptom symptom;
  std::string_view phrase;  // the table's words, never the log's
  Traceback traceback;
  MemoryMessage memory;
};

// The last run of a log that failed.
struct Log {
  Settings settings;
  std::vector<Event> events;  // the last few of each symptom, rank by rank
};

// Takes any bytes, and any number of them.
Log read_log(const Source& source);

}  // namespace longtune::logs
