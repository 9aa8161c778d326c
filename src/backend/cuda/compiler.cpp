#include "backend/cuda/compiler.h"

#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/DeviceType.h>
#include <dlfcn.h>

#include <filesystem>
#include <fstream>
#include <optional>
#include <random>
#include <sstream>
#include <vector>

#include "backend/shared_library.h"
#include "core/error.h"
#include "core/random.h"

namespace longtune::cuda {
namespace {

namespace fs = std::filesystem;

// The site-packages folder that holds torch/lib/libc10.so.
fs::path packages_folder() {
  Dl_info library{};
  if (dladdr(reinterpret_cast<void*>(&c10::DeviceTypeName), &library) == 0) return {};
  return fs::path{library.dli_fname}.parent_path() / ".." / "..";
}

// Where NVRTC may be, best first. A cubin from a later CUDA than PyTorch's may not suit the driver.
std::vector<fs::path> nvrtc_candidates() {
  const auto& pytorch = at::detail::getCUDAHooks();
  std::vector<int64_t> releases{13, 12};
  if (pytorch.hasCUDART()) releases = {pytorch.versionCUDART() / 1000};
  std::vector<fs::path> candidates;
  for (const int64_t release : releases) {
    const std::string name = fmt::format("libnvrtc.so.{}", release);
    const std::string wheel = release == 12 ? "cuda_nvrtc" : fmt::format("cu{}", release);
    candidates.push_back(packages_folder() / "nvidia" / wheel / "lib" / name);
    candidates.emplace_back(name);
  }
  return candidates;
}

class Nvrtc {
 public:
  static Nvrtc find() {
    std::vector<std::string> failures;
    for (const fs::path& path : nvrtc_candidates()) {
      const SharedLibrary library{path};
      if (library.is_open()) return {library, path.parent_path()};
      failures.push_back(library.why_not_open());
    }
    fail(Failure::machine, "Cannot load NVRTC, which comes with PyTorch's CUDA builds ({}).",
         fmt::join(failures, "; "));
  }

  const std::string& version() const { return version_; }

  std::string compile(const std::vector<const char*>& options) const {
    Program program = nullptr;
    const char* const* no_headers = nullptr;
    call("nvrtcCreateProgram", &program, std::string{fused_source()}.c_str(), "fused_kernels.cu", 0,
         no_headers, no_headers);
    const std::unique_ptr<Program, int (*)(Program*)> owner{
        &program, library_.function<int(Program*)>("nvrtcDestroyProgram")};
    if (status_of("nvrtcCompileProgram", program, static_cast<int>(options.size()),
                  options.data()) != 0) {
      const std::string log = output(program, "nvrtcGetProgramLog");
      fail(Failure::machine, "NVRTC {} cannot compile the fused kernels with {}: {}.", version_,
           fmt::join(options, " "), log.substr(0, log.find_last_of('\n')));
    }
    return output(program, "nvrtcGetCUBIN");
  }

 private:
  using Program = void*;

  Nvrtc(SharedLibrary library, const fs::path& folder) : library_(std::move(library)) {
    int major = 0;
    int minor = 0;
    call("nvrtcVersion", &major, &minor);
    version_ = fmt::format("{}.{}", major, minor);
    // NVRTC opens this by name, which finds it in a wheel only if it is loaded already.
    const SharedLibrary builtins{folder / ("libnvrtc-builtins.so." + version_)};
  }

  // The arguments must have exactly the types of the function's parameters.
  template <typename... Arguments>
  int status_of(const std::string& function, Arguments... arguments) const {
    return library_.function<int(Arguments...)>(function.c_str())(arguments...);
  }

  template <typename... Arguments>
  void call(const std::string& function, Arguments... arguments) const {
    const int status = status_of(function, arguments...);
    if (status == 0) return;
    fail(Failure::machine, "{} failed: {}.", function,
         library_.function<const char*(int)>("nvrtcGetErrorString")(status));
  }

  std::string output(Program program, const std::string& getter) const {
    size_t size = 0;
    call(getter + "Size", program, &size);
    std::string bytes(size, '\0');
    call(getter, program, bytes.data());
    return bytes;
  }

  SharedLibrary library_;
  std::string version_;
};

// A file in the cache holds this line, and then the cubin.
std::string checksum_line(uint64_t key, std::string_view cubin) {
  return fmt::format("{:016x}\n", derive(key, cubin));
}

std::optional<std::string> read_cached(const fs::path& path, uint64_t key) {
  std::ifstream file{path, std::ios::binary};
  std::string line;
  std::getline(file, line);
  std::ostringstream cubin;
  cubin << file.rdbuf();
  if (line + '\n' != checksum_line(key, cubin.str())) return std::nullopt;
  return cubin.str();
}

// Several processes may do this at once, so each writes a temporary file of its own.
void write_cached(const fs::path& path, uint64_t key, std::string_view cubin) {
  std::error_code ignored;
  fs::create_directories(path.parent_path(), ignored);
  const fs::path draft = fmt::format("{}.{:08x}", path.string(), std::random_device{}());
  std::ofstream file{draft, std::ios::binary};
  file << checksum_line(key, cubin) << cubin;
  file.close();
  if (file) fs::rename(draft, path, ignored);
  fs::remove(draft, ignored);
}

}  // namespace

std::string_view fused_source() {
  return {
#include "fused_source.inc"
  };
}

std::string fused_cubin(int capability, const std::string& cache_folder) {
  const Nvrtc nvrtc = Nvrtc::find();
  const std::string target = fmt::format("--gpu-architecture=sm_{}", capability);
  const std::vector options{target.c_str(), "--std=c++17", "--device-as-default-execution-space"};
  if (cache_folder.empty()) return nvrtc.compile(options);

  const uint64_t key =
      derive(0, fmt::format("{} {} {}", nvrtc.version(), fmt::join(options, " "), fused_source()));
  const fs::path path =
      fs::path{cache_folder} / fmt::format("sm{}-{:016x}.kernels", capability, key);
  if (std::optional<std::string> cached = read_cached(path, key)) return *std::move(cached);
  std::string cubin = nvrtc.compile(options);
  write_cached(path, key, cubin);
  return cubin;
}

}  // namespace longtune::cuda
