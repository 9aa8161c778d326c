#pragma once

#include <array>
#include <functional>

#include "core/file.h"
#include "format/token_store.h"
#include "longtune/data_row.h"

namespace longtune {

// A DataRow whose tokens lie elsewhere.
struct RowView {
  std::span<const Sample> samples;
  std::string_view place;
  std::optional<int32_t> group;
  bool is_masked = false;
};

// Refuses labels of another number than the ids.
std::vector<Sample> samples_in(const DataRow& row);

// A data set's rows as they were tokenized, before any is cut or packed. The file is mapped, so its
// tokens take no memory of ours. docs/formats.md has its layout.
class TokenFile {
 public:
  // Null if it is damaged, or of a later format.
  static std::shared_ptr<const TokenFile> open(std::unique_ptr<const File> file);

  const File& file() const { return *file_; }
  uint64_t fingerprint() const { return header_.token_checksum; }
  // All tokens as one sample.
  Sample joined() const;
  // What the tokenizer had to say of the rows.
  std::string_view notes() const;
  // The tokens that end the rows' answers. They follow the notes' text: a NUL, and their numbers.
  std::vector<int32_t> stop_tokens() const;

  void each_row(const std::function<void(const RowView&)>& visit) const;
  // For a pass over all tokens: now and then, lets the system have the pages that were read.
  void note_read(int64_t tokens) const;

 private:
  friend class TokenFileWriter;

  struct Header {
    std::array<char, 8> format{'l', 't', 't', 'o', 'k', '0', '0', '1'};
    int64_t tokens = 0;
    int64_t row_words = 0;
    int64_t note_bytes = 0;
    uint64_t token_checksum = 0;
    uint64_t other_checksum = 0;

    int64_t rows_start() const { return int64_t{sizeof(Header)} + 8 * tokens; }
    int64_t notes_start() const { return rows_start() + 4 * row_words; }
    Header with_checksums_of(const File& file) const;
    bool operator==(const Header&) const = default;
  };

  TokenFile(std::unique_ptr<const File> file, Header header);
  std::string_view stored_notes() const;
  const int32_t* words_at(int64_t offset) const {
    return reinterpret_cast<const int32_t*>(bytes_.get() + offset);
  }

  std::unique_ptr<const File> file_;
  Header header_;
  std::shared_ptr<const char> bytes_;
  mutable int64_t tokens_read_ = 0;
};

class TokenFileWriter {
 public:
  // It works in files without names there.
  explicit TokenFileWriter(const Path& folder);

  void add(const RowView& row);
  // Into an empty file that can be read too.
  void finish(const File& to, std::string_view notes);

 private:
  struct Stream {
    File file;
    std::vector<int32_t> waiting = {};

    void add(std::span<const int32_t> words);
    void flush();
  };

  Stream ids_;
  Stream labels_;
  Stream rows_;
};

}  // namespace longtune
