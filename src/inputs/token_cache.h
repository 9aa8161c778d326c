#pragma once

#include "format/token_file.h"
#include "front/services.h"
#include "parallel/host_collectives.h"

namespace longtune {

// One split's tokens, for every rank: from the cache, or else from the leader's front.
struct TokenSource {
  DataSource& rows;
  Reporter& reporter;
  HostCollectives collectives;
  DataSplit split;
  Path tokenizer_folder;
  // Sees each row, and may refuse it.
  std::function<void(const RowView&)> check;

  // Null if the split does not exist. All ranks call this together.
  std::shared_ptr<const TokenFile> open() const;
};

}  // namespace longtune
