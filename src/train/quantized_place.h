#pragma once

#include "backend/cpu/thread_pool.h"
#include "train/places.h"

namespace longtune {

// Fills a place whose home holds words of a QuantizedMatrix. A few rows are read at a time, so a
// weight that is quantized on the way is never whole in its plain form.
void read_quantized_place(Device& device, const Place& place, const StoredModel& files,
                          cpu::ThreadPool& threads);

}  // namespace longtune
