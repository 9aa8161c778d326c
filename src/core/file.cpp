#include "core/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <vector>

#include "core/error.h"
#include "core/random.h"
#include "core/span.h"
#include "core/text.h"

namespace longtune {
namespace {

constexpr int64_t largest_text_bytes = int64_t{128} << 20;
constexpr std::string_view draft_prefix = ".partial-";

int open_scratch(const Path& folder) {
  std::string name = (folder / ".longtune-XXXXXX").string();
  const int descriptor = mkostemp(name.data(), O_CLOEXEC);
  if (descriptor >= 0) unlink(name.c_str());
  return descriptor;
}

int open_as(const Path& path, File::Mode mode) {
  if (mode == File::Mode::scratch || mode == File::Mode::movable_scratch) return open_scratch(path);
  // Without O_NONBLOCK, opening a pipe that stands in for a file would wait for ever.
  if (mode == File::Mode::read) return open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC);
  const int flags = O_RDWR | O_CREAT | O_CLOEXEC | (mode == File::Mode::create ? O_TRUNC : 0);
  return open(path.c_str(), flags, 0666);
}

Error no_room_in_either(const Path& cache, std::string_view cause) {
  return {Failure::machine,
          fmt::format("Neither {} nor the temporary folder can take the run's working files. {} "
                      "Make room, or name another place with XDG_CACHE_HOME or TMPDIR.",
                      cache.string(), cause)};
}

}  // namespace

File::File(Path path, Mode mode)
    : path_(std::move(path)), mode_(mode), descriptor_(open_as(path_, mode)) {
  if (descriptor_ >= 0) return;
  if (mode_ != Mode::movable_scratch) fail_with_errno();
  move_to_temporary_folder();
}

File::~File() { close(descriptor_); }

int64_t File::size() const {
  struct stat status {};
  if (fstat(descriptor_, &status) != 0) fail_with_errno();
  return status.st_size;
}

void File::read(int64_t offset, void* data, int64_t bytes) const {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t count = pread(descriptor_, static_cast<char*>(data) + done,
                                static_cast<size_t>(bytes - done), offset + done);
    if (count == 0) refuse("{} ends early, at byte {}.", path_.string(), grouped(offset + done));
    if (count < 0 && errno != EINTR) fail_with_errno();
    done += std::max<ssize_t>(count, 0);
  }
}

void File::write(int64_t offset, const void* data, int64_t bytes) const {
  for (int64_t done = 0; done < bytes;) {
    const ssize_t count = pwrite(descriptor_, static_cast<const char*>(data) + done,
                                 static_cast<size_t>(bytes - done), offset + done);
    if (count < 0 && errno != EINTR) {
      if (mode_ != Mode::movable_scratch || has_moved_) fail_with_errno();
      move_to_temporary_folder();
    }
    done += std::max<ssize_t>(count, 0);
  }
}

void File::append(std::string_view text) const { write(size(), text.data(), std::ssize(text)); }

void File::append(const File& other) const {
  constexpr int64_t piece_bytes = 1 << 20;
  for (int64_t done = 0; done < other.size(); done += piece_bytes) {
    std::string piece(static_cast<size_t>(std::min(piece_bytes, other.size() - done)), '\0');
    other.read(done, piece.data(), std::ssize(piece));
    append(piece);
  }
}

std::shared_ptr<const char> File::map() const {
  const auto bytes = static_cast<size_t>(size());
  void* pages = mmap(nullptr, bytes, PROT_READ, MAP_SHARED, descriptor_, 0);
  if (pages == MAP_FAILED) fail_with_errno();
  return {static_cast<char*>(pages), [bytes](char* start) { munmap(start, bytes); }};
}

void File::reserve(int64_t bytes) const {
  do {
    errno = posix_fallocate(descriptor_, 0, bytes);
  } while (errno == EINTR);
  if (errno != 0) fail_with_errno();
}

void File::sync() const {
  // EINVAL: the file system cannot sync this. Some network mounts cannot sync folders.
  if (fsync(descriptor_) == 0 || errno == EINVAL) return;
  fail(Failure::machine, "Cannot write {}: {}.", path_.string(),
       std::generic_category().message(errno));
}

// A file system without locks lets everyone in.
bool File::try_lock() const {
  return flock(descriptor_, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

bool File::has_its_name() const {
  struct stat own {};
  struct stat named {};
  return fstat(descriptor_, &own) == 0 && stat(path_.c_str(), &named) == 0 &&
         own.st_dev == named.st_dev && own.st_ino == named.st_ino;
}

void File::move_to_temporary_folder() const {
  has_moved_ = true;
  try {
    const File moved{temporary_folder(), Mode::scratch};
    if (descriptor_ >= 0) moved.append(*this);
    std::swap(descriptor_, moved.descriptor_);
  } catch (const Error& error) {
    throw no_room_in_either(path_, error.what());
  }
}

void File::fail_with_errno() const {
  const std::string cause = std::generic_category().message(errno);
  if (mode_ == Mode::read) refuse("Cannot read {}: {}.", path_.string(), cause);
  if (has_moved_) {
    throw no_room_in_either(path_, fmt::format("{}: {}.", temporary_folder().string(), cause));
  }
  fail(Failure::machine, "Cannot {} {}: {}.", mode_ == Mode::scratch ? "keep a file in" : "write",
       path_.string(), cause);
}

Error as_error(const std::filesystem::filesystem_error& error) {
  return {Failure::machine,
          fmt::format("Cannot use {}: {}.", error.path1().string(), error.code().message())};
}

Path folder_named_by(const char* variable, const Path& otherwise) {
  const char* value = std::getenv(variable);
  return value != nullptr && *value != '\0' ? Path{value} : otherwise;
}

Path cache_folder() {
  return folder_named_by("XDG_CACHE_HOME", folder_named_by("HOME", ".") / ".cache") / "longtune";
}

Path temporary_folder() { return folder_named_by("TMPDIR", "/tmp"); }

Path nearest_existing(const Path& path) {
  Path nearest = absolute(path);
  while (!exists(nearest)) nearest = nearest.parent_path();
  return nearest;
}

bool is_a_plain_name(std::string_view name) {
  constexpr size_t longest = 255;
  return !name.empty() && name.size() <= longest && name != "." && name != ".." &&
         name.find_first_of(std::string_view{"/\0", 2}) == std::string_view::npos;
}

bool stays_inside(const Path& relative) {
  return !relative.empty() && std::ranges::all_of(relative, [](const Path& part) {
    return is_a_plain_name(part.native());
  });
}

void refuse_a_pointer(const File& file) {
  constexpr std::string_view start = "version https://git-lfs";
  std::string found(std::min<size_t>(start.size(), file.size()), '\0');
  file.read(0, found.data(), std::ssize(found));
  if (found != start) return;
  refuse("{} is a Git LFS pointer, and not the file itself. Run `git lfs pull` in its folder.",
         file.path().string());
}

std::string read_text(const Path& path) {
  const File file{path, File::Mode::read};
  const int64_t bytes = file.size();
  refuse_a_pointer(file);
  if (bytes > largest_text_bytes) {
    refuse("{} holds {}, and a file of its kind at most {}.", path.string(), size_text(bytes),
           size_text(largest_text_bytes));
  }
  std::string text(static_cast<size_t>(bytes), '\0');
  file.read(0, text.data(), bytes);
  return text;
}

void write_text(const Path& path, std::string_view text) {
  File{draft_of(path), File::Mode::create}.append(text);
  publish(path);
}

Path draft_of(const Path& path) {
  return path.parent_path() / (std::string{draft_prefix} + path.filename().string());
}

void publish(const Path& path) {
  File{draft_of(path), File::Mode::read}.sync();
  std::filesystem::rename(draft_of(path), path);
  File{std::filesystem::absolute(path).parent_path(), File::Mode::read}.sync();
}

bool is_draft(const Path& path) { return path.filename().string().starts_with(draft_prefix); }

uint64_t checksum_of(const File& file, int64_t offset, int64_t bytes) {
  constexpr int64_t piece_bytes = 1 << 18;
  uint64_t sum = 0;
  uint64_t index = 0;
  for (int64_t done = 0; done < bytes; done += piece_bytes) {
    const int64_t count = std::min(piece_bytes, bytes - done);
    std::vector<uint64_t> words(static_cast<size_t>(divide_up(count, sizeof(uint64_t))));
    file.read(offset + done, words.data(), count);
    for (const uint64_t word : words) sum += derive(word, index++);
  }
  return sum;
}

}  // namespace longtune
