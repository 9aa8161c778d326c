#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "format/token_store.h"
#include "longtune/data_row.h"

namespace longtune {

enum class Packing { none, best_fit, wrapped };
enum class Truncation { keep_start, keep_end };
// What a row holds: a sample, a preference pair, texts to contrast, or a text to encode.
enum class RowKind { sample, pair, contrast, text };

struct DataRules {
  int64_t vocabulary = 0;
  std::optional<int64_t> max_length;  // packing needs one
  Truncation truncation = Truncation::keep_start;
  Packing packing = Packing::none;
  RowKind kind = RowKind::sample;
  // If set, a pair that is too long keeps so many of its prompt's last tokens, and then the start.
  std::optional<int64_t> max_prompt_length;
};

// Refuses a token outside the vocabulary, and labels of another number than the ids.
Sample checked_sample(const DataRow::Tokens& tokens, std::string_view place, int64_t vocabulary);

// Samples, gathered into the units that a batch size counts: a row of the data, or a packed row.
class Dataset {
 public:
  Dataset() = default;
  Dataset(TokenStore samples, const std::vector<std::vector<int64_t>>& units,
          std::vector<int32_t> groups = {});

  const TokenStore& samples() const { return samples_; }
  int64_t units() const { return std::ssize(unit_ends_); }
  std::vector<Sample> samples_of(std::span<const int64_t> units) const;
  int64_t longest_sample() const;
  int64_t samples_in(int64_t unit) const { return std::ssize(members_of(unit)); }
  int64_t most_samples_in_a_unit() const;
  // The units of each group in turn. Empty if the rows named none.
  std::vector<Span> groups() const;
  // The most tokens that any batch of this many units can hold.
  int64_t largest_batch_tokens(int64_t batch_size) const;

  // Moves a few units, chosen by the seed, to a data set of their own. None moves if none would
  // stay.
  Dataset hold_out(uint64_t seed, int64_t least = 1);
  // The same, but the units of a prompt stay together, and the prompts alone decide which move: by
  // their last tokens, where some are cut to those.
  Dataset hold_out_prompts(uint64_t seed, std::optional<int64_t> last_tokens);

  // As TokenStore has it.
  template <typename Visit>
  void each_array(Visit visit) {
    samples_.each_array(visit);
    visit(members_);
    visit(unit_ends_);
    visit(groups_);
  }

 private:
  std::span<const int64_t> members_of(int64_t unit) const;
  Dataset subset(std::span<const int64_t> units) const;
  Dataset move_first(std::vector<int64_t> order, int64_t count);

  TokenStore samples_;
  std::vector<int64_t> members_;  // the samples of all units, one unit after another
  std::vector<int64_t> unit_ends_;
  std::vector<int32_t> groups_;  // of each unit
};

// Checks, cuts and packs rows as they are tokenized, and counts all that it leaves out.
class DatasetBuilder {
 public:
  explicit DatasetBuilder(DataRules rules) : rules_(rules) {}

  void add(const DataRow& row);
  // Refuses data with nothing to train on, under this name.
  Dataset finish(std::string_view name);
  // What was read, cut and dropped to make the finished data set.
  std::string summary(std::string_view name, const Dataset& finished) const;

 private:
  Sample cut(Sample sample, int64_t skipped = 0);
  void add_pair(Sample chosen, Sample rejected, std::string_view place);
  void add_texts(const DataRow& row);
  void keep_if_trained(Sample sample);
  void cut_into_blocks();
  std::string counts() const;

  DataRules rules_;
  TokenStore samples_;
  std::vector<std::vector<int64_t>> rows_of_texts_;
  std::vector<int32_t> groups_;
  int64_t rows_ = 0;
  int64_t cut_rows_ = 0;
  int64_t cut_tokens_ = 0;
  int64_t dropped_ = 0;
  int64_t remainder_tokens_ = 0;
};

}  // namespace longtune
