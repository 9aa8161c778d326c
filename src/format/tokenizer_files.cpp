#include "format/tokenizer_files.h"

#include <nlohmann/json.hpp>

#include "core/layout.h"
#include "core/random.h"

namespace longtune {

uint64_t fingerprint_of_tokenizer(const Path& folder) {
  uint64_t sum = 0;  // A folder lists its files in any order.
  const auto add = [&](const Path& path) {
    if (!is_regular_file(path)) return;
    const File file{path, File::Mode::read};
    sum += derive(checksum_of(file, 0, file.size()), path.filename().string());
  };
  for (const Path& entry : std::filesystem::directory_iterator{folder}) {
    if (!is_tokenizer_file(entry)) continue;
    add(entry);
    if (!is_directory(entry)) continue;
    for (const Path& file : std::filesystem::directory_iterator{entry}) add(file);
  }
  return sum;
}

std::vector<int32_t> stop_tokens_in(const Fields& config) {
  const std::string key{stop_tokens_key};
  if (!config.has(key)) return {};
  std::vector<int32_t> tokens;
  for (const Json& id :
       config.at(key).is_array() ? config.at(key) : Json::array({config.at(key)})) {
    if (!id.is_number_unsigned() || id > most_tokens)
      config.reject(key, "must be a token id, or a list of them");
    tokens.push_back(id.get<int32_t>());
  }
  return tokens;
}

}  // namespace longtune
