#include "outputs/metrics_log.h"

#include <fstream>
#include <nlohmann/json.hpp>

namespace longtune {
namespace {

constexpr int64_t log_piece_bytes = 1 << 16;

}  // namespace

void each_logged(const Path& folder, const std::function<void(Json&)>& visit) {
  if (!is_regular_file(folder / metrics_file)) return;
  std::ifstream metrics{folder / metrics_file};
  for (std::string text; std::getline(metrics, text);) {
    Json line = Json::parse(text, nullptr, false);
    if (line.is_object() && line.contains("step")) visit(line);
  }
}

void MetricsLog::take_over(const Path& folder, int64_t step) {
  each_logged(folder, [&](const Json& line) {
    if (line["step"] <= step) add(line);
  });
  bytes_taken_over_ = bytes_written_ = size();
  const Path path = folder / metrics_file;
  if (size() == 0) {
    remove(path);
    return;
  }
  write_from(0, File{draft_of(path), File::Mode::create});
  publish(path);
}

void MetricsLog::add(const Json& line) {
  unstored_ += json_text(line) + "\n";
  if (std::ssize(unstored_) < log_piece_bytes) return;
  try {
    if (!stored_) stored_.emplace(temporary_folder(), File::Mode::scratch);
    stored_->write(stored_bytes_, unstored_.data(), std::ssize(unstored_));
    stored_bytes_ = size();
    unstored_.clear();
  } catch (const Error&) {  // The lines stay in memory until there is room again.
  }
}

void MetricsLog::write_to(const Path& folder) {
  if (size() == 0) return;
  const File file{folder / metrics_file, File::Mode::append};
  write_from(std::min(file.size(), bytes_written_), file);
  bytes_written_ = size();
}

Json MetricsLog::added() const {
  Json lines = Json::array();
  std::string line;
  for (int64_t offset = bytes_taken_over_; offset < size();) {
    for (const char letter : piece_at(offset)) {
      line += letter;
      if (letter == '\n') lines.push_back(Json::parse(std::exchange(line, {})));
      ++offset;
    }
  }
  return lines;
}

std::string MetricsLog::piece_at(int64_t offset) const {
  if (!stored_ || offset >= stored_bytes_)
    return unstored_.substr(static_cast<size_t>(offset - stored_bytes_), log_piece_bytes);
  std::string piece(static_cast<size_t>(std::min(log_piece_bytes, stored_bytes_ - offset)), '\0');
  stored_->read(offset, piece.data(), std::ssize(piece));
  return piece;
}

void MetricsLog::write_from(int64_t offset, const File& to) const {
  while (offset < size()) {
    const std::string piece = piece_at(offset);
    to.write(offset, piece.data(), std::ssize(piece));
    offset += std::ssize(piece);
  }
}

}  // namespace longtune
