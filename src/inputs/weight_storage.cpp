#include "inputs/weight_storage.h"

#include <bit>

#include "core/error.h"
#include "format/families/family.h"

namespace longtune {
namespace {

// Calls `visit(name in the model, weight)` for each matrix that can be quantized.
template <typename Visit>
void each_projection(const ModelConfig& config, const Visit& visit) {
  Architecture{config, {}}.each_weight([&](const ModelStage& stage, const Weight& weight) {
    if (weight.projection) visit(stage.name_in_model(weight), weight);
  });
}

// Qwen3.5's files have these in float32 among bfloat16 weights. Unless their values need that, they
// are no reason to hold the whole model in float32.
bool is_needlessly_wide(const StoredTensor& tensor) {
  if (tensor.carried || tensor.dtype != DType::float32 || tensor.shape.size() != 1 ||
      tensor.name.find(".linear_attn.") == std::string::npos)
    return false;
  return std::ranges::all_of(tensor.floats({0, tensor.size()}), [](float value) {
    return static_cast<uint16_t>(std::bit_cast<uint32_t>(value)) == 0;
  });
}

}  // namespace

QuantizationRule WeightStorage::rule() const {
  if (quantized.empty()) return {};
  return [formats = std::make_shared<const std::map<std::string, Quantization>>(quantized)](
             const std::string& name) -> std::optional<Quantization> {
    const auto found = formats->find(name);
    if (found == formats->end()) return {};
    return found->second;
  };
}

QuantizationChoice::QuantizationChoice(const ModelSettings& settings, const Fields& model_config,
                                       bool merges_adapter)
    : checkpoint_(read_quantized_config(model_config)), merges_adapter_(merges_adapter) {
  if (settings.loads_in_4bit) asked_ = {settings.four_bit_code, settings.quantizes_scales};
}

void QuantizationChoice::review(const Settings& settings, const ModelConfig& config, bool has_lora,
                                const std::optional<FourBitRule>& trained_with,
                                Reporter& reporter) const {
  const bool trains_all = settings.call.is_among(training) && !has_lora;
  if (asked_ && trains_all) {
    refuse(
        "--load_in_4bit needs --use_peft, because quantized weights are frozen. Leave it out to "
        "train the whole model.");
  }
  if (!asked_ && (settings.model.quantizes_scales || settings.model.four_bit_code != Code::nf4))
    reporter.say("Without --load_in_4bit, the other 4-bit options have no effect.");
  if (trained_with && trained_with != in_use()) {
    reporter.say(fmt::format(
        "The adapter was trained on 4-bit weights ({}), and is now used on other weights.",
        trained_with->options()));
  }
  if (!checkpoint_) return;
  if (trains_all || (merges_adapter_ && !asked_)) {
    reporter.say(fmt::format(
        "The checkpoint's {} weights are unpacked first, {}. They keep their quantization error.",
        checkpoint_->name(),
        trains_all ? "for full fine-tuning, and are saved unquantized" : "to add the adapter"));
  } else if (keeps_four_bits() && on_load(config)) {
    reporter.say(keeps_bitsandbytes()
                     ? "The checkpoint's 4-bit weights are used as they are. --load_in_4bit "
                       "quantizes any experts that it has in 16 bits."
                     : "The checkpoint's MXFP4 experts are used as they are. --load_in_4bit "
                       "quantizes the linear layers.");
  } else if (on_load(config)) {
    reporter.say(fmt::format("The checkpoint's {} weights are quantized a second time, to 4 bits.",
                             checkpoint_->name()));
  } else if (asked_) {
    reporter.say("The checkpoint is in 4 bits already, and its weights are used as they are.");
  }
  if (checkpoint_->code == Code::fp8)
    reporter.say("Only the weights are FP8. Activations are not quantized, and need no scales.");
}

void QuantizationChoice::review_experts(const ModelConfig& config, const WeightStorage& storage,
                                        Reporter& reporter) const {
  if (!checkpoint_ || merges_adapter_) return;
  int64_t all = 0;
  int64_t plain = 0;
  each_projection(config, [&](const std::string& name, const Weight& weight) {
    if (!weight.holds_experts()) return;
    all += weight.whole_size();
    if (!storage.quantized.contains(name)) plain += weight.whole_size();
  });
  if (plain == 0) return;
  if (plain == all) {
    return reporter.say(
        fmt::format("The experts of this {} checkpoint are not quantized in memory. --load_in_4bit "
                    "quantizes them.",
                    checkpoint_->name()));
  }
  reporter.say(fmt::format(
      "{}% of the experts' weights are not quantized in memory, because the {} checkpoint does not "
      "quantize all experts of their layers alike. --load_in_4bit quantizes them.",
      divide_up(100 * plain, all), checkpoint_->name()));
}

std::optional<FourBitRule> QuantizationChoice::on_load(const ModelConfig& config) const {
  return keeps_bitsandbytes() && config.experts() == nullptr ? std::nullopt : asked_;
}

std::optional<FourBitRule> QuantizationChoice::in_use() const {
  if (!keeps_bitsandbytes()) return asked_;
  return FourBitRule{checkpoint_->code, checkpoint_->quantizes_scales};
}

std::optional<Quantization> QuantizationChoice::likely_format(const ModelConfig& config,
                                                              const std::string& name,
                                                              const Weight& weight) const {
  if (weight.projection == ProjectionKind::router) return {};
  const bool were_linear_layers = config.family->expert_files.has_a_tensor_for_each();
  if (weight.holds_experts() && checkpoint_->is_of_bitsandbytes() && !were_linear_layers) return {};
  return checkpoint_->likely_format(name, weight.shape);
}

// A router is small, and its rounding would change which experts are chosen. The linear layers that
// bitsandbytes left in 16 bits were left so on purpose.
WeightStorage QuantizationChoice::in_four_bits(const ModelConfig& config,
                                               WeightStorage storage) const {
  each_projection(config, [&](const std::string& name, const Weight& weight) {
    if (keeps_four_bits() && storage.quantized.contains(name)) return;
    storage.quantized.erase(name);
    if (weight.holds_experts() ||
        (weight.projection == ProjectionKind::linear && !keeps_bitsandbytes()))
      storage.quantized[name] = asked_.value_or(FourBitRule{}).format();
  });
  return storage;
}

WeightStorage QuantizationChoice::storage_of(const ModelConfig& config,
                                             const StoredTensors* files) const {
  const auto format_of = [&](const std::string& name,
                             const Weight& weight) -> std::optional<Quantization> {
    if (merges_adapter_ || !checkpoint_) return {};
    if (files == nullptr) return likely_format(config, name, weight);
    const StoredTensor& stored = files->at(name, weight.shape);
    return stored.quantized ? std::optional{stored.quantized->format()} : std::nullopt;
  };
  WeightStorage storage{.dtype = config.stored_dtype};
  each_projection(config, [&](const std::string& name, const Weight& weight) {
    if (const auto format = format_of(name, weight)) storage.quantized[name] = *format;
  });
  if (asked_) storage = in_four_bits(config, std::move(storage));
  const auto is_plain = [&](const StoredTensor& tensor) {
    return !storage.quantized.contains(tensor.name);
  };
  const auto narrow_if_exact = [](StoredTensor& tensor) {
    if (is_needlessly_wide(tensor)) tensor.dtype = DType::bfloat16;
    return true;
  };
  if (files != nullptr)
    storage.dtype = files->changed(is_plain).changed(narrow_if_exact).common_dtype();
  return storage;
}

}  // namespace longtune
