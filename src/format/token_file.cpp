#include "format/token_file.h"

#include <sys/mman.h>

#include <iterator>
#include <sstream>

#include "core/error.h"

namespace longtune {
namespace {

// A row's words are these, and then each sample's length.
enum RowWord { sample_count, group_or_none, masked, fixed_words };

}  // namespace

std::vector<Sample> samples_in(const DataRow& row) {
  std::vector<Sample> samples;
  for (const auto& [ids, labels] : row.samples) {
    if (ids.size() != labels.size())
      refuse("{}: {} ids come with {} labels.", row.place, ids.size(), labels.size());
    samples.push_back({std::ssize(ids), ids.data(), labels.data()});
  }
  return samples;
}

TokenFile::Header TokenFile::Header::with_checksums_of(const File& file) const {
  Header header = *this;
  header.token_checksum = checksum_of(file, sizeof(Header), 8 * tokens);
  header.other_checksum = checksum_of(file, rows_start(), file.size() - rows_start());
  return header;
}

TokenFile::TokenFile(std::unique_ptr<const File> file, Header header)
    : file_(std::move(file)), header_(header), bytes_(file_->map()) {}

std::shared_ptr<const TokenFile> TokenFile::open(std::unique_ptr<const File> file) {
  Header header;
  const int64_t size = file->size();
  if (size < header.rows_start()) return nullptr;
  file->read(0, &header, sizeof header);
  for (const int64_t count : {header.tokens, header.row_words, header.note_bytes}) {
    if (count < 0 || count > size) return nullptr;
  }
  if (header.format != Header{}.format || header.notes_start() + header.note_bytes != size ||
      header.with_checksums_of(*file) != header) {
    return nullptr;
  }
  return std::shared_ptr<const TokenFile>{new TokenFile{std::move(file), header}};
}

Sample TokenFile::joined() const {
  return {header_.tokens, words_at(sizeof(Header)), words_at(sizeof(Header)) + header_.tokens};
}

std::string_view TokenFile::stored_notes() const {
  return {bytes_.get() + header_.notes_start(), static_cast<size_t>(header_.note_bytes)};
}

std::string_view TokenFile::notes() const {
  return stored_notes().substr(0, stored_notes().find('\0'));
}

std::vector<int32_t> TokenFile::stop_tokens() const {
  const std::string_view text = stored_notes();
  std::istringstream numbers{std::string{text.substr(std::min(notes().size() + 1, text.size()))}};
  return {std::istream_iterator<int32_t>{numbers}, {}};
}

void TokenFile::each_row(const std::function<void(const RowView&)>& visit) const {
  const auto insist = [&](bool holds) {
    if (!holds) refuse("{} is damaged. Remove it.", file_->path().string());
  };
  std::span words{words_at(header_.rows_start()), static_cast<size_t>(header_.row_words)};
  std::vector<Sample> samples;
  for (int64_t first = 0; !words.empty(); words = words.subspan(fixed_words + samples.size())) {
    insist(words.size() >= fixed_words &&
           static_cast<size_t>(words[sample_count]) <= words.size() - fixed_words);
    samples.clear();
    for (const int32_t length : words.subspan(fixed_words, words[sample_count])) {
      insist(length >= 0 && length <= header_.tokens - first);
      samples.push_back(joined().slice({first, first + length}));
      first += length;
    }
    const int32_t group = words[group_or_none];
    visit({samples, "A cached row", group < 0 ? std::nullopt : std::optional{group},
           words[masked] != 0});
    note_read(all_tokens(samples));
  }
}

void TokenFile::note_read(int64_t tokens) const {
  constexpr int64_t most_held = 1 << 20;
  tokens_read_ += tokens;
  if (tokens_read_ < most_held) return;
  tokens_read_ = 0;
  madvise(const_cast<char*>(bytes_.get()), header_.notes_start(),
          MADV_DONTNEED);  // NOLINT: a C interface
}

TokenFileWriter::TokenFileWriter(const Path& folder)
    : ids_{{folder, File::Mode::movable_scratch}},
      labels_{{folder, File::Mode::movable_scratch}},
      rows_{{folder, File::Mode::movable_scratch}} {}

void TokenFileWriter::Stream::add(std::span<const int32_t> words) {
  constexpr size_t most_waiting = 1 << 16;
  if (waiting.size() + words.size() > most_waiting) flush();
  if (words.size() > most_waiting) return file.append(bytes_in(words));
  waiting.insert(waiting.end(), words.begin(), words.end());
}

void TokenFileWriter::Stream::flush() {
  file.append(bytes_in(waiting));
  waiting.clear();
}

void TokenFileWriter::add(const RowView& row) {
  rows_.add(std::array{static_cast<int32_t>(row.samples.size()), row.group.value_or(-1),
                       row.is_masked ? 1 : 0});
  for (const Sample& sample : row.samples) {
    rows_.add(std::array{static_cast<int32_t>(sample.length)});
    ids_.add({sample.ids, sample.ids + sample.length});
    labels_.add({sample.labels, sample.labels + sample.length});
  }
}

void TokenFileWriter::finish(const File& to, std::string_view notes) {
  for (Stream* stream : {&ids_, &labels_, &rows_}) stream->flush();
  TokenFile::Header header{.tokens = ids_.file.size() / 4,
                           .row_words = rows_.file.size() / 4,
                           .note_bytes = std::ssize(notes)};
  to.write(0, &header, sizeof header);
  for (const Stream* stream : {&ids_, &labels_, &rows_}) to.append(stream->file);
  to.append(notes);
  header = header.with_checksums_of(to);
  to.write(0, &header, sizeof header);
}

}  // namespace longtune
