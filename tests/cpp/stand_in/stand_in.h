#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "backend/backend.h"

// A GPU made of the host's processor, under the real CUDA back end: NVIDIA's driver and PyTorch's
// CUDA-only operators, each stricter than the original. There is one, for one thread at a time.
namespace longtune::stand_in {

// A figure for each library that computes attention.
struct Libraries {
  double flash_2 = 0;
  double flash_3 = 0;
  double cudnn = 0;
};

struct Settings {
  int capability = 86;
  int64_t total_bytes = int64_t{8} << 30;
  int driver_version = 13000;
  // What gives wrong values: "gemm", "attention", or the fused kernels whose names start so,
  // as "gated_activation" does for GatedActivation and GatedActivationBackward. So do "flash_3",
  // and in a single head "cudnn_forward" and "cudnn_backward". With "graphs_of_cudnn" it throws,
  // and with "workspace_of_cudnn" it takes too much memory.
  std::vector<std::string> broken;
  int multiprocessors = 1;
  // Operations a second, by the card's own clock.
  Libraries attention_speeds{.flash_2 = 3e14, .flash_3 = 4e14, .cudnn = 5e14};
};

struct Readings {
  int64_t host_waits = 0;
  std::set<std::string> launched;  // the entry points of fused kernels
  int64_t fused_launches = 0;
  int64_t float32_batches = 0;  // of matmuls
  int64_t flash_calls = 0;
  Libraries attention_operations;
  double seconds = 0;  // The card's clock, which only attention moves.
  // How the outputs lie in each graph that cuDNN has built, by how its inputs lie.
  std::map<std::string, std::string> cudnn_graphs;
  int64_t peak_temporary_bytes = 0;  // what PyTorch's operators allocated
  int64_t peak_bytes = 0;            // those and the driver's allocations
  // The rules that were broken, some of which a real GPU would let pass in silence.
  std::vector<std::string> violations;
};

Settings& settings();
const Readings& readings();

// As in a new process. No back end may be in use.
void reset();

// As importing its package does. A reset removes it.
void set_flash_3_installed(bool installed);

std::unique_ptr<Backend> make_backend(bool fused = true);

// The fused kernels, as the back end would load them.
std::string cubin();

}  // namespace longtune::stand_in
