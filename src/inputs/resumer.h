#pragma once

#include "longtune/run.h"

namespace longtune {

// What it takes to go on with an earlier run's work, from a front that is also this. The defaults
// suit one that has no chat templates and keeps no answers.
class Resumer {
 public:
  virtual ~Resumer() = default;

  // The day that chat templates take for today, as YYYY-MM-DD.
  virtual std::string template_date() { return {}; }
  // Before the data is read: the day on which the run first started.
  virtual void set_template_date(std::string_view /*date*/) {}

  virtual void bypass_token_cache(bool /*bypasses*/) {}
  // Whether the first release made other tokens of the rows. Known only where they were read: on
  // the leader, and without the cache. Evaluation rows that are held out count as the training rows
  // do.
  virtual bool was_mended(Front::Split /*split*/) { return false; }

  // After `open_answers`: a `model_identity`, as JSON. Refuses answers that another model wrote.
  virtual void hold_answers_to(std::string_view /*model_json*/) {}
};

inline Resumer& resumer_of(Front& front) {
  static Resumer defaults;
  auto* own = dynamic_cast<Resumer*>(&front);
  return own != nullptr ? *own : defaults;
}

}  // namespace longtune
