#include "run/model_identity.h"

#include <nlohmann/json.hpp>
#include <numeric>

#include "core/checksum.h"
#include "core/error.h"
#include "core/random.h"
#include "format/tokenizer_files.h"

namespace longtune {
namespace {

uint64_t tokenizer_fingerprint(const Path& folder) {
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

}  // namespace

std::string fingerprint_text(uint64_t key) { return fmt::format("fingerprint {:016x}", key); }

uint64_t shared_fingerprint(const StoredModel& model, const Team& team) {
  const Rank& rank = team.rank();
  const std::vector<uint64_t> shares =
      team.share(model.fingerprint({rank.local_index, rank.local_count}));
  const auto first = shares.begin() + (rank.index - rank.local_index);
  return std::reduce(first, first + rank.local_count);
}

std::optional<StoredModel> weights_if_at_hand(ModelSource& source, const Team& team) {
  std::optional<StoredModel> weights;
  try {
    weights = source.open_model();
  } catch (const Error&) {
    weights.reset();
  }
  return team.any(!weights) ? std::nullopt : weights;
}

std::map<std::string, std::string> model_identity(const ModelSource& source,
                                                  const std::optional<StoredModel>& weights,
                                                  const Team& team) {
  const std::optional<StoredTensors> adapter = source.open_adapter();
  std::map<std::string, std::string> identity{
      {"adapter",
       adapter ? fingerprint_text(derive(adapter->fingerprint(), source.method())) : "none"},
      {"model config", fingerprint_text(derive(0, json_text(source.config())))},
      {"generation config", fingerprint_text(derive(0, json_text(source.generation_config())))},
      {"tokenizer", fingerprint_text(tokenizer_fingerprint(source.tokenizer_folder()))}};
  if (weights) identity["model weights"] = fingerprint_text(shared_fingerprint(*weights, team));
  return identity;
}

}  // namespace longtune
