#include "format/beside_lora.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/layout.h"
#include "core/random.h"
#include "core/text.h"
#include "format/adapter.h"

namespace longtune {
namespace {

std::vector<int32_t> token_ids_in(const Json& list, const Fields& config, const std::string& key) {
  const auto is_id = [](const Json& id) {
    return id.is_number_integer() && id >= 0 && id < most_tokens;
  };
  if (!list.is_array() || !std::all_of(list.begin(), list.end(), is_id))
    config.reject(key, "must be a list of token ids, or give embed_tokens and lm_head a list each");
  std::set<int32_t> seen;
  for (const Json& id : list) {
    if (!seen.insert(id.get<int32_t>()).second)
      config.reject(key, fmt::format("has the token {} twice", json_text(id)));
  }
  return list.get<std::vector<int32_t>>();
}

void read_tokens(BesideLora& beside, const Fields& config, const std::string& key,
                 const BesideLoraSites& sites) {
  if (!config.is_set(key)) return;
  if (!config.at(key).is_object()) {
    beside.embedding_tokens = token_ids_in(config.at(key), config, key);
    return;
  }
  for (const auto& item : config.at(key).items()) {
    const std::vector<std::string> modules = sites.matching(item.key());
    const std::string module = modules.empty() ? "" : modules.front();
    if (module != embedding_name && module != head_name) {
      config.reject(key,
                    fmt::format("{} is not {}", shown(item.key()),
                                sites.on_bare_model ? "embed_tokens, and an encoder has no head"
                                                    : "embed_tokens or lm_head"));
    }
    std::vector<int32_t>& tokens =
        module == head_name ? beside.head_tokens : beside.embedding_tokens;
    if (!tokens.empty()) config.reject(key, fmt::format("names {} twice", module));
    tokens = token_ids_in(item.value(), config, key);
  }
}

void read_modules(BesideLora& beside, const Fields& config, const std::string& key,
                  const BesideLoraSites& sites) {
  if (config.is_set(key)) beside.modules_to_save = config.texts(key);
  for (const std::string& ending : beside.modules_to_save) {
    for (const std::string& module : sites.matching(ending)) beside.whole.insert(module);
  }
}

void append_missing(std::vector<int32_t>& tokens, const std::vector<int32_t>& more) {
  std::set<int32_t> present{tokens.begin(), tokens.end()};
  std::ranges::copy_if(more, std::back_inserter(tokens),
                       [&](int32_t id) { return present.insert(id).second; });
}

void train_new_tokens(BesideLora& beside, const std::vector<int32_t>& tokens, bool head_follows,
                      const BesideLoraSites& sites) {
  if (tokens.empty()) return;
  // PEFT cannot combine rows of a tied embedding with a whole head.
  if (head_follows && beside.whole.contains(head_name) &&
      beside.whole.emplace(embedding_name).second)
    beside.modules_to_save.emplace_back(projection_of(embedding_name));
  if (!beside.whole.contains(embedding_name)) append_missing(beside.embedding_tokens, tokens);
  if (!beside.whole.contains(head_name) && !sites.on_bare_model)
    append_missing(beside.head_tokens, tokens);
}

}  // namespace

bool BesideLora::changes_an_end() const {
  return has_tokens() || whole.contains(embedding_name) || whole.contains(head_name);
}

std::vector<int32_t> BesideLora::tokens_of(std::string_view module) const {
  if (holder_of(module) == embedding_name) return embedding_tokens;
  return module == head_name ? head_tokens : std::vector<int32_t>{};
}

bool BesideLora::covers(const BesideLora& other) const {
  const auto is_whole = [&](std::string_view module) { return whole.contains(holder_of(module)); };
  const auto has_rows = [&](std::string_view end) {
    std::vector<int32_t> tokens = tokens_of(end);
    append_missing(tokens, other.tokens_of(end));
    return is_whole(end) || tokens == tokens_of(end);
  };
  return std::ranges::all_of(other.whole, is_whole) && has_rows(embedding_name) &&
         has_rows(head_name);
}

std::string BesideLora::text() const {
  std::vector<std::string> parts;
  if (!whole.empty())
    parts.push_back(counted(std::ssize(whole), "whole module") + " of modules_to_save");
  if (has_tokens())
    parts.push_back(counted(std::ssize(embedding_tokens) + std::ssize(head_tokens), "token row") +
                    " of trainable_token_indices");
  const Json all = Json::array({whole, embedding_tokens, head_tokens, tied});
  return fmt::format("{} (fingerprint {:016x})", fmt::join(parts, " and "),
                     derive(0, json_text(all)));
}

std::vector<std::string> BesideLoraSites::matching(std::string_view ending) const {
  std::vector<std::string> found;
  std::ranges::copy_if(modules, std::back_inserter(found), [&](const std::string& module) {
    if (on_bare_model && module == head_name) return false;
    const std::string name =
        naming.outside(fmt::format("{}.", name_in_peft(module, on_bare_model)));
    return fmt::format(".{}", name).ends_with(fmt::format(".{}.", ending));
  });
  return found;
}

BesideLora read_beside_lora(const Fields& config, const BesideLoraKeys& keys,
                            const BesideLoraSites& sites, const std::vector<int32_t>& new_tokens) {
  BesideLora beside;
  read_modules(beside, config, keys.modules, sites);
  const bool head_follows = sites.tied && !sites.on_bare_model;
  beside.ensures_tying = config.flag(keys.tying, false);
  const bool shares_a_copy = head_follows && beside.ensures_tying && beside.changes_an_end();
  if (shares_a_copy) beside.whole.insert({std::string{embedding_name}, std::string{head_name}});

  read_tokens(beside, config, keys.tokens, sites);
  if (head_follows && beside.head_tokens.empty()) beside.head_tokens = beside.embedding_tokens;
  for (const std::string_view end : {embedding_name, head_name}) {
    if (!beside.whole.contains(end) || beside.tokens_of(end).empty()) continue;
    config.reject(keys.tokens,
                  fmt::format("{} trains all of {}{}. Leave one of them out", keys.modules, end,
                              head_follows ? ", and this model ties its embedding and head" : ""));
  }
  train_new_tokens(beside, new_tokens, head_follows, sites);

  const bool shares_rows = beside.embedding_tokens == beside.head_tokens;
  if (head_follows && beside.ensures_tying && !shares_rows)
    config.reject(
        keys.tokens,
        fmt::format("{} needs the same tokens, in the same order, for embed_tokens and lm_head",
                    keys.tying));
  const bool has_a_copy = beside.whole.contains(embedding_name) || beside.whole.contains(head_name);
  beside.tied = sites.tied && (shares_a_copy || (shares_rows && !has_a_copy));
  if (beside.tied) {
    beside.whole.erase(std::string{head_name});
    beside.head_tokens.clear();
  }
  return beside;
}

Json beside_lora_json(const BesideLora& beside) {
  const BesideLoraKeys keys;
  Json fields = Json::object();
  if (!beside.modules_to_save.empty()) fields[keys.modules] = beside.modules_to_save;
  if (beside.ensures_tying) fields[keys.tying] = true;
  if (beside.head_tokens.empty()) {
    if (beside.has_tokens()) fields[keys.tokens] = beside.embedding_tokens;
    return fields;
  }
  for (const std::string_view end : {embedding_name, head_name}) {
    if (const std::vector<int32_t> tokens = beside.tokens_of(end); !tokens.empty())
      fields[keys.tokens][std::string{projection_of(end)}] = tokens;
  }
  return fields;
}

}  // namespace longtune
