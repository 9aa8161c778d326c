#include "outputs/completions_log.h"

#include <fstream>
#include <nlohmann/json.hpp>

#include "format/json.h"

namespace longtune {
namespace {

// Both as in python/longtune/output/completion_log.py.
constexpr std::string_view completions_file = "completions.jsonl";
constexpr std::string_view line_start = R"({"step": )";

bool comes_after(const Json& line, int64_t step, bool is_evaluated) {
  if (!line.contains("advantage") || !line.contains("step") || !line.contains("evaluation"))
    return false;
  return line["step"] > step ||
         (line["step"] == step && line["evaluation"] == true && !is_evaluated);
}

// The bytes before the first line that must go, if any must.
std::optional<size_t> bytes_to_keep(const Path& path, int64_t step, bool is_evaluated) {
  std::ifstream file{path};
  size_t bytes = 0;
  for (std::string text; std::getline(file, text); bytes += text.size() + 1) {
    const bool is_cut_short =
        file.eof() && line_start.starts_with(text.substr(0, line_start.size()));
    if (is_cut_short || comes_after(Json::parse(text, nullptr, false), step, is_evaluated))
      return bytes;
  }
  return {};
}

}  // namespace

void keep_completions_until(const Path& folder, int64_t step, bool is_evaluated) {
  const Path path = folder / completions_file;
  std::error_code ignored;  // The front warns when it cannot write there either.
  if (!is_regular_file(path, ignored)) return;
  const std::optional<size_t> bytes = bytes_to_keep(path, step, is_evaluated);
  if (bytes == 0U) {
    remove(path, ignored);
  } else if (bytes) {
    resize_file(path, *bytes, ignored);
  }
}

}  // namespace longtune
