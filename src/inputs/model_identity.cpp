#include "inputs/model_identity.h"

#include <nlohmann/json.hpp>
#include <numeric>

#include "core/error.h"
#include "core/random.h"

namespace longtune {

uint64_t shared_fingerprint(const StoredModel& model, const HostCollectives& collectives) {
  const Rank& rank = collectives.rank();
  const std::vector<uint64_t> shares =
      collectives.share(model.fingerprint({rank.local_index, rank.local_count}));
  const auto first = shares.begin() + (rank.index - rank.local_index);
  return std::reduce(first, first + rank.local_count);
}

std::optional<StoredModel> weights_if_at_hand(ModelSource& source,
                                              const HostCollectives& collectives) {
  std::optional<StoredModel> weights;
  try {
    weights = source.open_model();
  } catch (const Error&) {
    weights.reset();
  }
  return collectives.any(!weights) ? std::nullopt : weights;
}

Provenance model_identity(const ModelSource& source, const std::optional<StoredModel>& weights,
                          const HostCollectives& collectives) {
  const std::optional<StoredTensors> adapter = source.open_adapter();
  Provenance identity{
      {"adapter",
       adapter ? fingerprint_text(derive(adapter->fingerprint(), source.method())) : "none"},
      {"model config", fingerprint_text(derive(0, json_text(source.config())))},
      {"generation config", fingerprint_text(derive(0, json_text(source.generation_config())))},
      {"tokenizer", fingerprint_text(source.tokenizer_fingerprint())}};
  if (weights)
    identity["model weights"] = fingerprint_text(shared_fingerprint(*weights, collectives));
  return identity;
}

}  // namespace longtune
