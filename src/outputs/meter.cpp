#include "outputs/meter.h"

#include <fmt/format.h>

#include <cmath>

#include "core/text.h"

namespace longtune {

double seconds_since(std::chrono::steady_clock::time_point start) {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

void Meter::show(int64_t done, int64_t tokens) {
  constexpr double seconds_between_lines = 60;
  if (done == first_) return;
  const double seconds = seconds_since(started_);
  const double speed = static_cast<double>(tokens) / seconds;
  const double left =
      seconds * static_cast<double>(all_ - done) / static_cast<double>(done - first_);
  reporter_.progress(
      {.step = done, .steps = all_, .loss = NAN, .tokens_per_second = speed, .seconds_left = left});
  if (done < all_ && seconds < said_at_ + seconds_between_lines) return;
  said_at_ = seconds;
  reporter_.say(fmt::format("{} {} of {}, {} tokens a second{}.", what_, grouped(done),
                            counted(all_, "row"), grouped(std::llround(speed)),
                            done < all_ ? ", " + duration_text(left) + " left" : ""));
}

}  // namespace longtune
