#include "inputs/token_cache.h"

#include <unistd.h>

#include <random>

#include "core/error.h"

namespace longtune {
namespace {

using Tokens = std::shared_ptr<const TokenFile>;

Path cached_path(std::string_view key) { return cache_folder() / "tokens" / key; }

Tokens find_cached(std::string_view key) {
  if (key.empty() || access(cached_path(key).c_str(), R_OK) != 0) return nullptr;
  return TokenFile::open(std::make_unique<File>(cached_path(key), File::Mode::read));
}

// This folder may be full or impossible to create. Scratch files then move to another folder.
Path working_folder() {
  Path folder = cached_path("").parent_path();
  std::error_code ignored;
  create_directories(folder, ignored);
  return folder;
}

std::unique_ptr<File> working_file() {
  return std::make_unique<File>(working_folder(), File::Mode::movable_scratch);
}

// Several runs may tokenize the same data at once. A cache that is full only costs time.
void keep_in_cache(const File& tokens, std::string_view key, Reporter& reporter) {
  const Path draft = draft_of(cached_path(fmt::format("{}-{}", key, std::random_device{}())));
  try {
    File{draft, File::Mode::create}.append(tokens);
    std::filesystem::rename(draft, cached_path(key));
  } catch (const std::runtime_error& error) {
    std::error_code ignored;
    remove(draft, ignored);
    reporter.warn(fmt::format(
        "The tokens are not cached. {} Set XDG_CACHE_HOME to cache them elsewhere.", error.what()));
  }
}

Tokens read_from_front(const TokenSource& source, std::string_view key) {
  TokenFileWriter writer{working_folder()};
  const auto notes =
      source.rows.read_rows(source.split, source.tokenizer_folder, [&](const DataRow& row) {
        const std::vector<Sample> samples = samples_in(row);
        const RowView view{
            .samples = samples, .place = row.place, .group = row.group, .is_masked = row.is_masked};
        source.check(view);
        writer.add(view);
      });
  if (!notes) return nullptr;
  auto file = working_file();
  writer.finish(*file, *notes);
  if (!key.empty()) keep_in_cache(*file, key, source.reporter);
  const Tokens cached = find_cached(key);
  return cached ? cached : TokenFile::open(std::move(file));
}

// If cached rows fail a check, the data is read again so that the message can name the row.
Tokens leaders_tokens(const TokenSource& source, std::string_view key) {
  try {
    if (Tokens cached = find_cached(key)) {
      cached->each_row(source.check);
      source.reporter.say("The tokens are in the cache.");
      return cached;
    }
  } catch (const Error& error) {
    if (error.failure() != Failure::input) throw;
  }
  return read_from_front(source, key);
}

// Broadcasts the leader's tokens. A rank that has no `own` tokens returns its copy of them.
Tokens hand_round(const Tokens& own, const HostCollectives& collectives) {
  constexpr int64_t piece_bytes = 1 << 22;
  std::unique_ptr<File> copy = own ? nullptr : working_file();
  const int64_t bytes = collectives.share(own ? own->file().size() : 0).front();
  for (int64_t done = 0; done < bytes; done += piece_bytes) {
    std::vector<char> piece(static_cast<size_t>(std::min(piece_bytes, bytes - done)));
    if (collectives.leads()) own->file().read(done, piece.data(), std::ssize(piece));
    collectives.broadcast(piece);
    if (copy) copy->append(bytes_in(piece));
  }
  return own ? own : TokenFile::open(std::move(copy));
}

}  // namespace

Tokens TokenSource::open() const {
  std::string key = collectives.leads() ? rows.rows_key(split, tokenizer_folder) : "";
  Tokens tokens = collectives.leads() ? leaders_tokens(*this, key) : nullptr;
  if (!collectives.any(tokens != nullptr)) return nullptr;
  collectives.broadcast(key);
  if (!collectives.leads()) tokens = find_cached(key);
  const uint64_t leaders = collectives.share(tokens ? tokens->fingerprint() : 0).front();
  if (tokens && tokens->fingerprint() != leaders) tokens = nullptr;
  if (collectives.any(tokens == nullptr)) tokens = hand_round(tokens, collectives);
  ensure(tokens != nullptr, "the tokens came whole");
  return tokens;
}

}  // namespace longtune
