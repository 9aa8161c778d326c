#include "batch/dataset.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

#include "batch/order.h"
#include "core/error.h"
#include "core/random.h"
#include "core/text.h"

namespace longtune {
namespace {

using Units = std::vector<std::vector<int64_t>>;

Units in_runs(int64_t samples, int64_t run) {
  Units units(static_cast<size_t>(samples / run));
  for (int64_t sample = 0; sample < samples; ++sample) units[sample / run].push_back(sample);
  return units;
}

int64_t held_out_of(int64_t count, int64_t least = 1) {
  constexpr int64_t one_in = 20;
  constexpr int64_t most = 256;
  return count <= least ? 0 : std::clamp(count / one_in, least, most);
}

// Best fit decreasing: the longest sample first, each into the fullest row that has room for it.
Units best_fit(const TokenStore& samples, int64_t capacity) {
  std::vector<int64_t> order = in_order(samples.size());
  std::stable_sort(order.begin(), order.end(),
                   [&](int64_t a, int64_t b) { return samples[a].length > samples[b].length; });
  Units units;
  std::multimap<int64_t, size_t> by_room;
  for (const int64_t sample : order) {
    const int64_t length = samples[sample].length;
    auto row = by_room.lower_bound(length);
    if (row == by_room.end()) {
      row = by_room.emplace(capacity, units.size());
      units.emplace_back();
    }
    units[row->second].push_back(sample);
    by_room.emplace(row->first - length, row->second);
    by_room.erase(row);
  }
  return units;
}

}  // namespace

Dataset::Dataset(TokenStore samples, const Units& units, std::vector<int32_t> groups)
    : samples_(std::move(samples)), groups_(std::move(groups)) {
  for (const auto& unit : units) {
    members_.insert(members_.end(), unit.begin(), unit.end());
    unit_ends_.push_back(std::ssize(members_));
  }
}

std::span<const int64_t> Dataset::members_of(int64_t unit) const {
  const auto end = unit_ends_.begin() + unit;
  return {members_.begin() + (unit == 0 ? 0 : *(end - 1)), members_.begin() + *end};
}

std::vector<Sample> Dataset::samples_of(std::span<const int64_t> units) const {
  std::vector<Sample> samples;
  for (const int64_t unit : units) {
    for (const int64_t sample : members_of(unit)) samples.push_back(samples_[sample]);
  }
  return samples;
}

int64_t Dataset::longest_sample() const {
  int64_t longest = 0;
  for (int64_t sample = 0; sample < samples_.size(); ++sample) {
    longest = std::max(longest, samples_[sample].length);
  }
  return longest;
}

int64_t Dataset::most_samples_in_a_unit() const {
  int64_t most = 0;
  for (int64_t unit = 0; unit < units(); ++unit) most = std::max(most, samples_in(unit));
  return most;
}

std::vector<Span> Dataset::groups() const {
  std::vector<Span> runs;
  for (int64_t unit = 0; unit < std::ssize(groups_); ++unit) {
    if (unit == 0 || groups_[unit] != groups_[unit - 1]) runs.push_back({unit, unit});
    ++runs.back().end;
  }
  return runs;
}

int64_t Dataset::largest_batch_tokens(int64_t batch_size) const {
  std::vector<int64_t> tokens;
  for (int64_t unit = 0; unit < units(); ++unit) {
    tokens.push_back(0);
    for (const int64_t sample : members_of(unit)) tokens.back() += samples_[sample].length;
  }
  const auto end = tokens.begin() + std::min(batch_size, units());
  std::nth_element(tokens.begin(), end, tokens.end(), std::greater<>{});
  return std::accumulate(tokens.begin(), end, int64_t{0});
}

Dataset Dataset::subset(std::span<const int64_t> units) const {
  Dataset subset;
  for (const int64_t unit : units) {
    for (const int64_t sample : members_of(unit)) {
      subset.members_.push_back(subset.samples_.size());
      subset.samples_.add(samples_[sample]);
    }
    subset.unit_ends_.push_back(subset.samples_.size());
    if (!groups_.empty()) subset.groups_.push_back(groups_[unit]);
  }
  return subset;
}

Dataset Dataset::move_first(std::vector<int64_t> order, int64_t count) {
  std::sort(order.begin() + count, order.end());
  Dataset held = subset(std::span{order}.first(static_cast<size_t>(count)));
  *this = subset(std::span{order}.subspan(static_cast<size_t>(count)));
  return held;
}

Dataset Dataset::hold_out(uint64_t seed, int64_t least) {
  return move_first(shuffled(units(), seed), held_out_of(units(), least));
}

Dataset Dataset::hold_out_prompts(uint64_t seed, std::optional<int64_t> last_tokens) {
  std::vector<uint64_t> lots;
  for (int64_t unit = 0; unit < units(); ++unit) {
    const Sample first = samples_[members_of(unit).front()];
    const int64_t end = first.prompt_length();
    lots.push_back(std::accumulate(first.ids + end - std::min(end, last_tokens.value_or(end)),
                                   first.ids + end, seed,
                                   [](uint64_t key, int32_t id) { return derive(key, id); }));
  }
  std::vector<int64_t> order = in_order(units());
  std::ranges::stable_sort(order, {}, [&](int64_t unit) { return lots[unit]; });
  const std::set<uint64_t> prompts{lots.begin(), lots.end()};
  const uint64_t first_to_stay = *std::next(prompts.begin(), held_out_of(std::ssize(prompts)));
  return move_first(std::move(order),
                    std::ranges::count_if(lots, [&](uint64_t lot) { return lot < first_to_stay; }));
}

Sample checked_sample(const DataRow::Tokens& tokens, std::string_view place, int64_t vocabulary) {
  const auto& [ids, labels] = tokens;
  if (ids.size() != labels.size()) {
    refuse("{}: {} ids come with {} labels.", place, ids.size(), labels.size());
  }
  const auto check = [&](int32_t token, std::string_view kind) {
    if (token >= 0 && token < vocabulary) return;
    refuse(
        "{}: the {} {} is outside the model's vocabulary of {}. Is the tokenizer the model's own?",
        place, kind, token, grouped(vocabulary));
  };
  for (const int32_t id : ids) check(id, "token id");
  for (const int32_t label : labels) {
    if (label != no_label) check(label, "label");
  }
  return {std::ssize(ids), ids.data(), labels.data()};
}

void DatasetBuilder::add(const DataRow& row) {
  const size_t least = rules_.kind == RowKind::pair || rules_.kind == RowKind::contrast ? 2 : 1;
  if (row.samples.size() < least ||
      (row.samples.size() > least && rules_.kind != RowKind::contrast)) {
    refuse("{}: the row has {}, and needs {}.", row.place,
           counted(std::ssize(row.samples), "sample"), least);
  }
  ++rows_;
  const auto sample = [&](size_t index) {
    return checked_sample(row.samples[index], row.place, rules_.vocabulary);
  };
  if (rules_.kind == RowKind::pair) return add_pair(sample(0), sample(1), row.place);
  if (rules_.kind != RowKind::sample) return add_texts(row);
  rules_.packing == Packing::wrapped ? samples_.add(sample(0)) : keep_if_trained(cut(sample(0)));
}

void DatasetBuilder::add_texts(const DataRow& row) {
  rows_of_texts_.emplace_back();
  if (row.group) groups_.push_back(*row.group);
  for (const DataRow::Tokens& tokens : row.samples) {
    const Sample whole = checked_sample(tokens, row.place, rules_.vocabulary);
    const Sample text = cut(whole);
    if (whole.prompt_length() == whole.length)
      refuse("{}: a text is empty: it has no token. Fill it in, or remove the row.", row.place);
    if (text.prompt_length() == text.length) {
      refuse("{}: --max_length {} leaves nothing of a text after the {} before it. Raise it.",
             row.place, text.length, counted(whole.prompt_length(), "token"));
    }
    rows_of_texts_.back().push_back(samples_.size());
    samples_.add(text);
  }
}

Sample DatasetBuilder::cut(Sample sample, int64_t skipped) {
  const int64_t length =
      std::min(sample.length - skipped, rules_.max_length.value_or(sample.length));
  const bool keeps_end = rules_.truncation == Truncation::keep_end && !rules_.max_prompt_length;
  cut_rows_ += length < sample.length ? 1 : 0;
  cut_tokens_ += sample.length - length;
  return sample.slice(Span{0, length}.shifted(keeps_end ? sample.length - length : skipped));
}

void DatasetBuilder::add_pair(Sample chosen, Sample rejected, std::string_view place) {
  for (const Sample& sample : {chosen, rejected}) {
    if (sample.trained_tokens() > 0) continue;
    refuse(
        "{}: an answer has no token of its own after the prompt's {}. Fill it in, or remove the "
        "row.",
        place, grouped(sample.prompt_length()));
  }
  const int64_t longer = std::max(chosen.length, rejected.length);
  int64_t skipped = 0;
  if (rules_.max_prompt_length && longer > rules_.max_length.value_or(longer)) {
    skipped = std::max<int64_t>(chosen.prompt_length() - *rules_.max_prompt_length, 0);
  }
  chosen = cut(chosen, skipped);
  rejected = cut(rejected, std::min(skipped, rejected.length));
  if (chosen.trained_tokens() == 0 || rejected.trained_tokens() == 0) {
    ++dropped_;
    return;
  }
  samples_.add(chosen);
  samples_.add(rejected);
}

void DatasetBuilder::keep_if_trained(Sample sample) {
  if (sample.trained_tokens() > 0) {
    samples_.add(sample);
  } else {
    ++dropped_;
  }
}

void DatasetBuilder::cut_into_blocks() {
  const TokenStore whole = std::exchange(samples_, {});
  const Sample all = whole.joined();
  const int64_t length = *rules_.max_length;
  for (int64_t start = 0; start + length <= all.length; start += length) {
    keep_if_trained({length, all.ids + start, all.labels + start});
  }
  remainder_tokens_ = all.length % length;
}

Dataset DatasetBuilder::finish(std::string_view name) {
  if (rules_.packing == Packing::wrapped) cut_into_blocks();
  if (samples_.size() == 0) refuse("{} has no token to train on ({}).", name, counts());
  if (!rows_of_texts_.empty()) return {std::move(samples_), rows_of_texts_, std::move(groups_)};
  const Units units = rules_.packing == Packing::best_fit
                          ? best_fit(samples_, *rules_.max_length)
                          : in_runs(samples_.size(), rules_.kind == RowKind::pair ? 2 : 1);
  return {std::move(samples_), units};
}

std::string DatasetBuilder::summary(std::string_view name, const Dataset& finished) const {
  const bool packed = rules_.packing != Packing::none;
  return fmt::format("{} has {}{} ({}).", name, counted(finished.samples().tokens(), "token"),
                     packed ? " in " + counted(finished.units(), "packed row") : "", counts());
}

std::string DatasetBuilder::counts() const {
  std::string text = "read " + counted(rows_, "row");
  if (cut_rows_ > 0) {
    text += fmt::format("; --max_length {} cut {} by {} in all", *rules_.max_length,
                        counted(cut_rows_, "sample"), counted(cut_tokens_, "token"));
  }
  if (dropped_ > 0) {
    const char* unit = rules_.packing == Packing::wrapped ? "block" : "sample";
    text += fmt::format("; dropped {} with no token to train on",
                        counted(dropped_, rules_.kind == RowKind::pair ? "pair" : unit));
  }
  if (remainder_tokens_ > 0) {
    text += fmt::format("; dropped the last {}, short of a block of {}",
                        counted(remainder_tokens_, "token"), *rules_.max_length);
  }
  return text;
}

}  // namespace longtune
