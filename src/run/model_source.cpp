#include "run/model_source.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "format/tokenizer_files.h"
#include "model/weight_check.h"
#include "run/encoding.h"
#include "run/lora_options.h"

namespace longtune {
namespace {

// A file, or a folder's files. The copies are writable, and no links, unlike the hub's.
void copy_texts(const Path& source, const Path& folder) {
  const Path copy = folder / source.filename();
  if (is_regular_file(source)) write_text(copy, read_text(source));
  if (!is_directory(source)) return;
  create_directory(copy);
  for (const Path& file : std::filesystem::directory_iterator{source}) {
    if (is_regular_file(file)) write_text(copy / file.filename(), read_text(file));
  }
}

}  // namespace

ModelSource::ModelSource(const Options& options, Front& front) : front_(front) {
  if (const std::optional<Path> folder = adapter_named_as_model(options, front)) {
    read_adapter(*folder, options);
    front.say(fmt::format("{} is an adapter, and is taken as --adapter. Its model is {}.",
                          options.text("model_name_or_path"), shown(adapter_.base_model)));
    find_merged_adapter(options);
  } else {
    find_adapter(options);
    if (options.has("model_name_or_path")) set_base_model(named_model(options));
    find_merged_adapter(options);
    // These two also apply to a model that an adapter names.
    if (options.has("model_revision")) adapter_.base_revision = options.text("model_revision");
    if (options.has("subfolder")) extras_.subfolder = options.text("subfolder");
  }
  const Path path = find_model(options);
  find_tokenizer();

  config_ = std::make_shared<Json>(read_json(path));
  if (options.has("rope_scaling")) extras_.rope_scaling = json_text(options.at("rope_scaling"));
  if (!extras_.rope_scaling.empty()) {
    if (read_model_config({*config_, path.string()}).rotary.scaled) {
      front.say("--rope_scaling replaces the rotary scaling that the model was trained with.");
    }
    override_rotary_scaling(*config_, Json::parse(extras_.rope_scaling));
  }
  ModelConfig config = read_model_config({*config_, path.string()});
  longest_text_ = options.optional_integer("max_length").value_or(config.trained_positions);
  if (options.command() == Command::merge && extras_.encoding)
    longest_text_ = extras_.encoding->recorded_length.value_or(longest_text_);
  choose_encoding(options);
  config.bidirectional = extras_.encoding && extras_.encoding->bidirectional;
  if (pools(options)) config.pooling = extras_.encoding->pooling;
  const bool has_lora = !adapter_.lora.targets.empty();
  model_.emplace(config, has_lora ? std::optional{adapter_.lora} : std::nullopt);
}

ModelSource::ModelSource(const Options& options, Front& front, const Json& config)
    : front_(front), is_a_lone_config_(true), config_(std::make_shared<Json>(config)) {
  model_.emplace(read_model_config({config, std::string{config_file}}),
                 options.flag("use_peft") ? std::optional{chosen_lora(options)} : std::nullopt);
}

void ModelSource::find_adapter(const Options& options) {
  if (options.has("adapter")) {
    read_adapter(locate(front_, {options.text("adapter")}, Wanted::adapter), options);
  } else if (options.flag("use_peft")) {
    adapter_.lora = chosen_lora(options);
  } else if (!options.given("use_peft") &&
             (options.given("lora_r") || options.given("lora_target_modules"))) {
    front_.say("Without --use_peft the LoRA options have no effect: the whole model is trained.");
  }
}

void ModelSource::read_adapter(const Path& folder, const Options& options) {
  adapter_folder_ = folder;
  adapter_weights_ = open_adapter_weights(front_, folder);
  adapter_ = read_adapter_config(folder, *adapter_weights_);
  extras_ = read_extras(folder);
  reconcile(adapter_.lora, options);
}

void ModelSource::find_merged_adapter(const Options& options) {
  std::string& name = extras_.merged_adapter;
  if (options.has("peft_model_name_or_path")) name = options.text("peft_model_name_or_path");
  if (name.empty() || (options.call().plans && !adapter_.base_model.empty())) return;
  if (!options.has("peft_model_name_or_path") && Path{name}.is_absolute() && !exists(Path{name})) {
    refuse(
        "{} was trained over the adapter {}, which is not there. Name its place with "
        "--peft_model_name_or_path.",
        adapter_folder_->string(), name);
  }
  merged_folder_ = locate(front_, {name}, Wanted::adapter);
  if (merged_folder_ == name) name = canonical(*merged_folder_).string();
  const StoredTensors tensors = open_adapter_weights(front_, *merged_folder_);
  const AdapterConfig merged = read_adapter_config(*merged_folder_, tensors);
  merged_ = {merged.lora, tensors};
  const Extras recorded = read_extras(*merged_folder_);
  if (!recorded.merged_adapter.empty()) {
    refuse("{} lies over a merged adapter itself. Make a model of it with longtune merge first.",
           name);
  }
  if (adapter_.base_model.empty())
    set_base_model({merged.base_model, merged.base_revision, recorded.subfolder});
  if (extras_.rope_scaling.empty()) extras_.rope_scaling = recorded.rope_scaling;
  if (!extras_.encoding) extras_.encoding = recorded.encoding;
}

ModelAddress ModelSource::base_model() const {
  return {adapter_.base_model, adapter_.base_revision, extras_.subfolder};
}

void ModelSource::set_base_model(ModelAddress address) {
  adapter_.base_model = std::move(address.name);
  adapter_.base_revision = std::move(address.revision);
  extras_.subfolder = std::move(address.subfolder);
}

// Returns the path of its config.
Path ModelSource::find_model(const Options& options) {
  if (adapter_.base_model.empty()) refuse("Name the model with --model_name_or_path.");
  const Path found = locate(front_, base_model(), Wanted::description);
  Path path = config_path(found, options.call());
  is_a_lone_config_ = path == found;
  folder_ = absolute(path).parent_path();
  // An adapter must find a local model again from any working directory.
  if (base_model().is_local())
    set_base_model({canonical(folder_).string(), adapter_.base_revision});
  if (!is_a_lone_config_ && !adapter_folder_ && exists(folder_ / adapter_config_file)) {
    front_.say(
        "The model's own weights are used. The adapter beside them is not, "
        "unless you also give it as --adapter.");
  }
  if (!extras_.encoding && !is_a_lone_config_) extras_.encoding = read_extras(folder_).encoding;
  return path;
}

void ModelSource::choose_encoding(const Options& options) {
  std::optional<Encoding>& encoding = extras_.encoding;
  if (options.call().is_among(embedding)) {
    const std::array names{adapter_.base_model, options.text("model_name_or_path"),
                           Fields{*config_, std::string{config_file}}.text("_name_or_path", "")};
    encoding = chosen_encoding(options, encoding.value_or(Encoding{}), names);
    front_.begin(json_text(options.with({{"text_template", encoding->text_template}}).json()));
    if (pools(options)) front_.say(fmt::format("The encoder has {}.", encoding->text()));
  } else if (encoding && options.command() != Command::merge) {
    if (encoding->bidirectional && front_.rank().index == 0)
      front_.warn(
          "The model was trained as an encoder, with bidirectional attention. Here it is causal.");
    encoding.reset();
  }
}

// An adapter's own come first.
void ModelSource::find_tokenizer() {
  tokenizer_folder_ = folder_;
  for (const Path& folder : folders()) {
    if (exists(folder / "tokenizer_config.json")) tokenizer_folder_ = folder;
    if (const Path path = folder / generation_config_file; exists(path)) {
      generation_config_ = read_text(path);
      Fields{parse_json(generation_config_, path.string()), path.string()}.keys();
    }
  }
}

Json ModelSource::generation_config() const {
  return generation_config_.empty() ? Json::object() : Json::parse(generation_config_);
}

std::string ModelSource::method() const {
  const std::optional<Lora>& lora = model().lora;
  if (!lora) return "full fine-tuning";
  return fmt::format("LoRA of rank {} and scale {} on {}", lora->rank, lora->scale(),
                     fmt::join(lora->targets, ", "));
}

std::vector<Path> ModelSource::folders() const {
  return {folder_, merged_folder_.value_or(folder_), adapter_folder_.value_or(folder_)};
}

DType ModelSource::stored_dtype() const {
  if (!extras_.merged_adapter.empty()) return DType::float32;
  if (opened_dtype_) return *opened_dtype_;
  if (folder_.empty()) return model().config.stored_dtype;
  try {
    return open_safetensors(folder_, *config_).common_dtype();
  } catch (const Error&) {  // A plan needs no weights, and `open_model` reports what is wrong.
    return model().config.stored_dtype;
  }
}

StoredModel ModelSource::open_model() {
  folder_ = locate(front_, base_model(), Wanted::model);
  StoredModel files{open_model_weights(front_, folder_, *config_)};
  check_model(model(), files.tensors);
  opened_dtype_ = files.tensors.common_dtype();
  if (merged_) {
    check_adapter({model().config, merged_->lora}, merged_->tensors);
    files.merged.push_back(*merged_);
  }
  return files;
}

std::optional<StoredTensors> ModelSource::open_adapter() const {
  if (adapter_weights_) check_adapter(model(), *adapter_weights_);
  return adapter_weights_;
}

void ModelSource::describe_model(const Path& folder, DType dtype) const {
  Json config = *config_;
  set_stored_dtype(config, dtype);
  config.erase(named_weights_key);
  write_json(folder / config_file, config);
  for (const Path& file : std::filesystem::directory_iterator{folder_}) {
    // The code that its config names is copied, and never run.
    if (config.contains("auto_map") && file.extension() == ".py") copy_texts(file, folder);
  }
  write_extras(folder, {.encoding = extras_.encoding}, longest_text_);
  save_tokenizer(folder);
}

void ModelSource::describe_adapter(const Path& folder) const {
  write_adapter_config(folder, adapter_);
  write_extras(folder, extras_, longest_text_);
  save_tokenizer(folder);
}

// The generation config goes with the tokenizer, since it says which tokens end an answer.
void ModelSource::save_tokenizer(const Path& folder) const {
  if (!generation_config_.empty()) write_text(folder / generation_config_file, generation_config_);
  if (front_.save_changed_tokenizer(tokenizer_folder_, folder)) return;
  for (const Path& file :
       std::vector<Path>{std::filesystem::directory_iterator{tokenizer_folder_}, {}}) {
    if (is_tokenizer_file(file)) copy_texts(file, folder);
  }
}

DType chosen_dtype(const Options& options) {
  return options.text("dtype") == name_of(DType::bfloat16) ? DType::bfloat16 : DType::float32;
}

}  // namespace longtune
