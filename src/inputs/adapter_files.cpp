#include "inputs/adapter_files.h"

#include "core/error.h"
#include "core/text.h"
#include "format/lora/expert_adapters.h"
#include "format/multimodal.h"
#include "inputs/model_files.h"

namespace longtune {
namespace {

std::string_view name_within_peft(std::string_view tensor) {
  return tensor.starts_with(peft_prefix) ? tensor.substr(peft_prefix.size()) : tensor;
}

// The default naming is that of an adapter that was made through the text model's own class.
Naming naming_of_adapter(const ModelConfig& model, const StoredTensors& tensors) {
  if (!may_have_multimodal_names(model)) return {};
  const auto is_used = [&](const std::string& start) {
    return std::ranges::any_of(tensors.all(), [&](const auto& item) {
      return name_within_peft(item.first).starts_with(start);
    });
  };
  if (Naming bare = peft_naming(model, true); is_used(bare.outside("layers."))) return bare;
  for (const Naming& naming : multimodal_namings()) {
    if (is_used(naming.outside(decoder_prefix))) return naming;
  }
  const bool is_of_text_class =
      is_used("layers.") || is_used(fmt::format("{}layers.", decoder_prefix));
  return is_of_text_class ? Naming{} : peft_naming(model, false);
}

// LoRA's B starts as zero, and stays so in a module that no sample reached.
bool changes_the_model(const StoredTensor& tensor) {
  if (tensor.name.ends_with(".lora_A.weight")) return false;
  if (!tensor.name.ends_with(".lora_B.weight")) return true;
  return std::ranges::any_of(tensor.floats({0, tensor.size()}),
                             [](float value) { return value != 0; });
}

}  // namespace

AdapterFiles::AdapterFiles(Hub& hub, const Path& path)
    : folder(path), config(path), tensors(open_adapter_weights(hub, path)), on_disk_(tensors) {}

Lora AdapterFiles::lora_on(const ModelConfig& model, const LoraSites& sites, bool saves,
                           std::vector<std::string>& warnings) {
  config.naming = naming_of_adapter(model, on_disk_);
  ModelConfig text_model = model;
  text_model.multimodal = nullptr;
  std::vector<std::string> unused;
  const StoredTensors used = on_disk_.changed([&](const StoredTensor& tensor) {
    const std::string_view name = name_within_peft(tensor.name);
    const bool is_of_text_class = config.naming.prefixes.empty();
    const std::optional<std::string> own =
        is_of_text_class ? std::string{name} : config.naming.in_engine(name);
    if (own && !carries(text_model, *own)) return true;
    if (!own && saves && changes_the_model(tensor)) {
      refuse(
          "{} has trained {}, outside the text model, and longtune would not save that. Merge the "
          "adapter with PEFT (merge_and_unload), and name the merged model instead.",
          on_disk_.source().string(), tensor.name);
    }
    unused.push_back(tensor.name);
    return false;
  });
  tensors = with_whole_expert_adapters(
      model, used.named_as(config.naming.after(std::string{peft_prefix})));
  if (!unused.empty()) {
    warnings.push_back(fmt::format(
        "{}: longtune leaves out {} that {}, such as {}.", on_disk_.source().string(),
        counted(std::ssize(unused), "tensor"),
        saves ? "would change nothing in the model" : "text never reaches", unused.front()));
  }
  return config.lora_on(sites, tensors, warnings);
}

}  // namespace longtune
