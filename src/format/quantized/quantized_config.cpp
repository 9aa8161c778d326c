#include "format/quantized/quantized_config.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/text.h"
#include "format/adapter.h"
#include "format/multimodal.h"
#include "format/quantized/quantizer.h"

namespace longtune {
namespace {

[[noreturn]] void refuse_method(const Fields& model_config, std::string_view method) {
  refuse(
      "{}: by its quantization_config, the model is quantized with {}, but longtune reads only "
      "bitsandbytes' 4-bit weights, FP8 and gpt-oss's MXFP4. "
      "Name the model that they were made from, and add --load_in_4bit to save memory.",
      model_config.source(), method);
}

std::string method_name(const std::string& method) {
  if (method == "gptq") return "GPTQ";
  if (method == "awq") return "AWQ";
  if (method == "mxfp4") return "MXFP4";
  return method == "gguf" ? "GGUF" : shown(method);
}

std::vector<std::string> first_list_among(const Fields& config,
                                          std::initializer_list<const char*> keys) {
  for (const char* key : keys) {
    if (config.has(key)) return config.texts(key);
  }
  return {};
}

bool was_saved_by_transformers_4(const Fields& model_config) {
  const Json version = model_config.json().value("transformers_version", Json{});
  return version.is_string() && version.get<std::string>().starts_with("4.");
}

QuantizedConfig read_bitsandbytes_config(const Fields& config, bool skips_experts) {
  const std::string key = "bnb_4bit_quant_type";
  const std::optional<Code> code = named<Code>(four_bit_names, config.text(key, "fp4"));
  if (!code) config.reject(key, "must be nf4 or fp4");
  return {.code = *code,
          .quantizes_scales = config.flag("bnb_4bit_use_double_quant", false),
          .skipped_modules = first_list_among(config, {"llm_int8_skip_modules"}),
          .skips_experts = skips_experts};
}

QuantizedConfig read_fp8_config(const Fields& config) {
  if (config.text("fmt", "e4m3") != "e4m3") config.reject("fmt", "only e4m3 is supported");
  QuantizedConfig fp8{
      .code = Code::fp8,
      .skipped_modules = first_list_among(config, {"modules_to_not_convert", "ignored_layers"})};
  const std::string key = "weight_block_size";
  if (config.contains(key)) fp8.fp8_block.emplace();
  if (!config.has(key)) return fp8;
  const auto is_size = [](const Json& size) {
    return size.is_number_unsigned() && size > 0 && size <= 1 << 20;
  };
  const Json& block = config.at(key);
  if (!block.is_array() || block.size() != 2 || !std::all_of(block.begin(), block.end(), is_size))
    config.reject(key, "must be null or two sizes, such as [128, 128]");
  fp8.fp8_block = block.get<Shape>();
  return fp8;
}

QuantizedConfig read_method(const Fields& model_config) {
  const Fields config = model_config.object(quantization_key);
  if (config.flag("load_in_8bit", false))
    refuse_method(model_config, "bitsandbytes' 8-bit method (LLM.int8)");
  // Early checkpoints of bitsandbytes name no method.
  const std::string method =
      config.text("quant_method", config.is_set("load_in_4bit") ? "bitsandbytes" : "");
  if (method == "bitsandbytes")
    return read_bitsandbytes_config(config, !was_saved_by_transformers_4(model_config));
  if (method == "mxfp4" && model_config.text("model_type", "") == "gpt_oss")
    return {.code = Code::mxfp4};
  if (method == "fp8") return read_fp8_config(config);
  refuse_method(model_config, method.empty() ? "an unnamed method" : method_name(method));
}

}  // namespace

std::string_view name_of_method(Code code) {
  if (code == Code::fp8) return "FP8";
  return code == Code::mxfp4 ? "MXFP4" : "4-bit";
}

Quantization QuantizedConfig::fp8_format(const Shape& shape) const {
  Shape block = fp8_block.value_or(Shape{128, 128});
  if (block.empty()) block = {shape.front(), round_up(shape.back(), QuantizedMatrix::group)};
  return {.code = Code::fp8, .block = block.back(), .block_rows = block.front()};
}

std::optional<Quantization> QuantizedConfig::likely_format(std::string_view weight,
                                                           const Shape& shape) const {
  const std::string module = fmt::format(".{}.", module_of(weight));
  for (const std::string& skipped : skipped_modules) {
    if (module.find("." + skipped + ".") != std::string::npos) return {};
  }
  const bool is_of_experts = shape.size() == 3;
  if (code == Code::fp8) return is_of_experts ? stacked(fp8_format(shape)) : fp8_format(shape);
  if (code == Code::mxfp4) return is_of_experts ? std::optional{mxfp4_format} : std::nullopt;
  if (is_of_experts && skips_experts) return {};
  return FourBitRule{code}.format();
}

std::optional<QuantizedConfig> read_quantized_config(const Fields& model_config) {
  const Fields holder =
      model_config.is_set(quantization_key) ? model_config : text_part_of(model_config);
  if (!holder.is_set(quantization_key)) return {};
  QuantizedConfig config = read_method(holder);
  for (std::string& module : config.skipped_modules) {
    if (const std::optional<std::string> name = name_in_text_model(module + "."))
      module = name->substr(0, name->size() - 1);
  }
  return config;
}

}  // namespace longtune
