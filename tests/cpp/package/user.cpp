#include <longtune/error.h>
#include <longtune/run.h>

// The installed headers are complete, and the library loads and exports its entry point.
int main() {
  auto* volatile entry = &longtune::run;
  return entry == nullptr ? 1 : 0;
}
