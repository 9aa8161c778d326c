#include "format/extras.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/layout.h"
#include "core/text.h"

namespace longtune {
namespace {

constexpr int64_t extras_format = 1;

Pooling read_pooling(const Fields& config) {
  if (!config.flag("skip_instruction", true))
    config.reject("skip_instruction", "longtune never pools an instruction");
  const auto pooling = named<Pooling>(pooling_names, config.text("pooling_mode", "mean"));
  if (pooling) return *pooling;
  config.reject("pooling_mode", fmt::format("must be one of: {}", fmt::join(pooling_names, ", ")));
}

}  // namespace

std::string Encoding::text() const {
  return fmt::format(
      "{} attention and {} pooling{}", bidirectional ? "bidirectional" : "causal",
      name_in(pooling_names, pooling),
      text_template == "{}" ? "" : ", with texts written as " + json_text(text_template));
}

Extras read_extras(const Path& folder) {
  const Path path = folder / extras_file;
  const Json json = exists(path) ? read_json(path) : Json{{"format", extras_format}};
  const Fields fields{json, path.string()};
  fields.integer("format", 1, extras_format);
  Extras extras{fields.has("rope_scaling") ? json_text(fields.at("rope_scaling")) : "",
                fields.text("merged_adapter", ""),
                {},
                fields.text("subfolder", "")};
  if (fields.has("bnb_4bit_quant_type")) {
    const auto code = named<Code>(four_bit_names, fields.text("bnb_4bit_quant_type"));
    if (!code) fields.reject("bnb_4bit_quant_type", "must be nf4 or fp4");
    extras.four_bit = {*code, fields.flag("use_bnb_nested_quant", false)};
  }
  if (exists(folder / llm2vec_file)) {
    const Json recorded = read_json(folder / llm2vec_file);
    const Fields config{recorded, (folder / llm2vec_file).string()};
    extras.encoding = {fields.flag("bidirectional", true), read_pooling(config),
                       fields.text("text_template", "")};
    if (config.has("max_length"))
      extras.encoding->recorded_length = config.integer("max_length", 1, most_tokens);
  }
  return extras;
}

void write_extras(const Path& folder, const Extras& extras, int64_t longest) {
  Json json{{"format", extras_format}};
  if (!extras.rope_scaling.empty()) json["rope_scaling"] = Json::parse(extras.rope_scaling);
  if (!extras.merged_adapter.empty()) json["merged_adapter"] = extras.merged_adapter;
  if (!extras.subfolder.empty()) json["subfolder"] = extras.subfolder;
  if (const std::optional<FourBitRule>& rule = extras.four_bit) {
    json["bnb_4bit_quant_type"] = name_in(four_bit_names, rule->code);
    json["use_bnb_nested_quant"] = rule->quantizes_scales;
  }
  if (const std::optional<Encoding>& encoding = extras.encoding) {
    json["bidirectional"] = encoding->bidirectional;
    json["text_template"] = encoding->text_template;
    write_json(folder / llm2vec_file, {{"pooling_mode", name_in(pooling_names, encoding->pooling)},
                                       {"max_length", longest},
                                       {"doc_max_length", longest},
                                       {"skip_instruction", true}});
  }
  if (json.size() > 1) write_json(folder / extras_file, json);
}

}  // namespace longtune
