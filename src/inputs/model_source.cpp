#include "inputs/model_source.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/text.h"
#include "format/tokenizer_files.h"
#include "inputs/encoding.h"
#include "inputs/lora_options.h"
#include "model/weight_check.h"

namespace longtune {
namespace {

ModelUse use_in(const Options& options) {
  const Call call = options.call();
  return {call.is_among(training), !call.is_among(embedding | set_of(Command::merge)),
          options.flag("trust_remote_code")};
}

// The first few.
std::string some_of(const std::vector<std::string>& names) {
  constexpr int64_t most = 12;
  const int64_t count = std::min<int64_t>(std::ssize(names), most);
  const int64_t others = std::ssize(names) - count;
  return fmt::format("{}{}", fmt::join(names.begin(), names.begin() + count, ", "),
                     others > 0 ? fmt::format(" and {} more", grouped(others)) : "");
}

}  // namespace

ModelSource::AdapterFiles::AdapterFiles(Front& front, const Path& path)
    : folder(path), config(path), tensors(open_adapter_weights(front, path)) {}

ModelSource::ModelSource(const Options& options, Front& front)
    : front_(front),
      merges_(options.command() == Command::merge),
      named_model_(options.text("model_name_or_path")),
      named_adapter_(options.text("adapter")) {
  if (const std::optional<Path> folder = adapter_named_as_model(options, front)) {
    read_adapter(*folder);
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
  tokenizer_folder_ = folder_;
  for (const Path& folder : folders()) take_tokenizer_from(folder);  // An adapter's own win.

  ModelConfig config = read_config(path, options);
  if (auto* hub = dynamic_cast<Hub*>(&front))
    hub->set_model_type(Fields{*config_, path.string()}.text("model_type", ""));
  if (!options.call().plans) tokenizer_fingerprint_ = fingerprint_of_tokenizer(tokenizer_folder_);
  fit_adapters(config, options);
  keep_files_to_save(options);
  longest_text_ = options.optional_integer("max_length").value_or(config.trained_positions);
  if (merges_ && extras_.encoding)
    longest_text_ = extras_.encoding->recorded_length.value_or(longest_text_);
  choose_encoding(options);
  config.bidirectional = extras_.encoding && extras_.encoding->bidirectional;
  if (pools(options)) config.pooling = extras_.encoding->pooling;
  build_model(config);
}

void ModelSource::build_model(const ModelConfig& config) {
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
    read_adapter(locate(front_, {options.text("adapter")}, Wanted::adapter));
  } else if (options.flag("use_peft")) {
    adapter_.lora = chosen_lora(options);
  } else if (!options.given("use_peft") &&
             (options.given("lora_r") || options.given("lora_target_modules"))) {
    front_.say("Without --use_peft the LoRA options have no effect: the whole model is trained.");
  }
}

void ModelSource::read_adapter(const Path& folder) {
  const PeftConfig& config = adapter_files_.emplace(front_, folder).config;
  extras_ = read_extras(folder);
  set_base_model({config.base_model(), config.base_revision(), extras_.subfolder});
}

void ModelSource::find_merged_adapter(const Options& options) {
  std::string& name = extras_.merged_adapter;
  if (options.has("peft_model_name_or_path")) name = options.text("peft_model_name_or_path");
  if (name.empty() || (options.call().plans && !adapter_.base_model.empty())) return;
  if (!options.has("peft_model_name_or_path") && Path{name}.is_absolute() && !exists(Path{name})) {
    refuse(
        "{} was trained over the adapter {}, which is not there. Name its place with "
        "--peft_model_name_or_path.",
        adapter_files_->folder.string(), name);
  }
  const Path folder = locate(front_, {name}, Wanted::adapter);
  if (folder == name) name = canonical(folder).string();
  const PeftConfig& merged = merged_files_.emplace(front_, folder).config;
  const Extras recorded = read_extras(folder);
  if (!recorded.merged_adapter.empty()) {
    refuse("{} lies over a merged adapter itself. Make a model of it with longtune merge first.",
           name);
  }
  if (adapter_.base_model.empty())
    set_base_model({merged.base_model(), merged.base_revision(), recorded.subfolder});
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
  const auto lies_here = [&](const std::optional<AdapterFiles>& files) {
    return files && equivalent(files->folder, folder_);
  };
  if (!is_a_lone_config_ && exists(folder_ / adapter_config_file) && !lies_here(adapter_files_) &&
      !lies_here(merged_files_)) {
    front_.say(
        "The model's own weights are used. The adapter beside them, which Transformers would "
        "apply, is ignored unless you give that folder as --adapter.");
  }
  if (!extras_.encoding && !is_a_lone_config_) extras_.encoding = read_extras(folder_).encoding;
  return path;
}

ModelConfig ModelSource::read_config(const Path& path, const Options& options) {
  config_ = std::make_shared<Json>(read_json(path));
  const Fields fields{*config_, path.string()};
  if (options.has("rope_scaling")) extras_.rope_scaling = json_text(options.at("rope_scaling"));
  if (!extras_.rope_scaling.empty()) {
    const bool replaces = has_rotary_scaling(fields);
    const std::string source =
        options.has("rope_scaling")
            ? "--rope_scaling"
            : fmt::format("The rope_scaling in the adapter's {}", extras_file);
    *config_ = with_rotary_scaling(fields, {Json::parse(extras_.rope_scaling), source});
    if (replaces)
      front_.say("--rope_scaling replaces the rotary scaling that the model was trained with.");
  }
  ModelConfig model = read_model_config(fields, use_in(options));
  if (!model.ignored.empty()) {
    warn(fmt::format("{}: longtune ignores {}, as Transformers does for this model_type.",
                     path.string(), some_of(model.ignored)));
  }
  return model;
}

void ModelSource::fit_adapters(const ModelConfig& model, const Options& options) {
  std::vector<std::string> warnings;
  if (adapter_files_) {
    adapter_.lora = adapter_files_->config.lora_on(model, adapter_files_->tensors, warnings);
    reconcile(adapter_.lora, options);
  }
  if (merged_files_)
    merged_lora_ = merged_files_->config.lora_on(model, merged_files_->tensors, warnings);
  for (const std::string& warning : warnings) warn(warning);
}

void ModelSource::keep_files_to_save(const Options& options) {
  const bool saves = merges_ || (options.call().is_among(training) && !options.call().plans &&
                                 !options.flag("preview"));
  if (!saves || front_.rank().index > 0) return;
  tokenizer_files_.keep(tokenizer_folder_, is_tokenizer_file);
  // The code that its config names is copied, and never run.
  if (config_->contains("auto_map"))
    code_files_.keep(folder_, [](const Path& file) { return file.extension() == ".py"; });
}

void ModelSource::warn(const std::string& text) const {
  if (front_.rank().index == 0) front_.warn(text);
}

void ModelSource::choose_encoding(const Options& options) {
  std::optional<Encoding>& encoding = extras_.encoding;
  if (options.call().is_among(embedding)) {
    const std::array names{adapter_.base_model, options.text("model_name_or_path"),
                           Fields{*config_, std::string{config_file}}.text("_name_or_path", "")};
    encoding = chosen_encoding(options, encoding.value_or(Encoding{}), names);
    front_.begin(json_text(options.with({{"text_template", encoding->text_template}}).json()));
    if (pools(options)) front_.say(fmt::format("The encoder has {}.", encoding->text()));
  } else if (encoding && !merges_) {
    if (encoding->bidirectional)
      warn("The model was trained as an encoder, with bidirectional attention. Here it is causal.");
    encoding.reset();
  }
}

void ModelSource::take_tokenizer_from(const Path& folder) {
  if (exists(folder / "tokenizer_config.json")) tokenizer_folder_ = folder;
  if (const Path path = folder / generation_config_file; exists(path)) {
    generation_config_ = read_text(path);
    Fields{parse_json(generation_config_, path.string()), path.string()}.keys();
  }
}

Json ModelSource::generation_config() const {
  return generation_config_.empty() ? Json::object() : Json::parse(generation_config_);
}

std::vector<int32_t> ModelSource::stop_tokens() const {
  const std::vector<int32_t> own =
      stop_tokens_in({generation_config(), std::string{generation_config_file}});
  return own.empty() ? stop_tokens_in({*config_, std::string{config_file}}) : own;
}

void ModelSource::learn_to_stop_at(std::span<const int32_t> tokens) {
  std::vector<int32_t> stops;
  try {
    stops = stop_tokens();
  } catch (const Error&) {  // Such as an id of -1, which stops nothing.
    stops.clear();
  }
  for (const int32_t token : tokens) {
    if (std::ranges::count(stops, token) > 0) continue;
    stops.push_back(token);
    Json config = generation_config();
    config[stop_tokens_key] = stops;
    generation_config_ = config.dump(2) + "\n";
    front_.say(
        fmt::format("Answers end with token {}, at which the model does not stop yet. The saved {} "
                    "adds it to {}.",
                    token, generation_config_file, stop_tokens_key));
  }
}

std::string ModelSource::method() const {
  const std::optional<Lora>& lora = model().lora;
  return lora ? lora->text() : "full fine-tuning";
}

std::vector<Path> ModelSource::folders() const {
  std::vector<Path> paths{folder_};
  if (merged_files_) paths.push_back(merged_files_->folder);
  if (adapter_files_) paths.push_back(adapter_files_->folder);
  std::erase_if(paths, [](const Path& path) { return !exists(path); });
  return paths;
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

void ModelSource::hold_model() {
  held_ = open_model();
  held_fingerprint_ = held_->fingerprint();
}

ModelSource ModelSource::for_stage(const Options& options) const {
  const bool has_new_adapter = options.text("adapter") != named_adapter_;
  if (!has_new_adapter && options.text("model_name_or_path") != named_model_)
    return {options, front_};
  ModelSource stage = *this;
  if (has_new_adapter) {
    const Path folder = options.text("adapter");
    stage.adapter_files_.emplace(front_, folder);
    stage.fit_adapters(model().config, options);
    stage.take_tokenizer_from(folder);
    if (stage.tokenizer_folder_ == folder)
      stage.tokenizer_fingerprint_ = fingerprint_of_tokenizer(folder);
  } else if (!adapter_files_ && !options.flag("use_peft")) {
    stage.adapter_.lora = {};
  }
  stage.build_model(model().config);
  return stage;
}

StoredModel ModelSource::open_model() {
  if (held_) {
    if (held_->fingerprint() == held_fingerprint_) return *held_;
    refuse(
        "The weights in {} were overwritten during the run. What it has finished is kept. Restore "
        "them, and go on with --resume_from_checkpoint auto.",
        folder_.string());
  }
  folder_ = locate(front_, base_model(), Wanted::model);
  std::vector<std::string> left_out;
  StoredModel files{
      as_causal_model(model(), open_model_weights(front_, folder_, *config_), left_out)};
  if (merges_ && lacks_head(model(), files.tensors)) {  // Then the result has none either.
    ModelConfig headless = model().config;
    headless.pooling = Pooling::mean;
    build_model(headless);
  }
  check_model(model(), files.tensors);
  if (!left_out.empty()) {
    warn(
        fmt::format("{} also holds {}, outside the language model. That is neither used nor saved.",
                    folder_.string(), some_of(left_out)));
  }
  opened_dtype_ = files.tensors.common_dtype();
  if (merged_files_) {
    check_adapter({model().config, merged_lora_}, merged_files_->tensors);
    files.merged.push_back({merged_lora_, merged_files_->tensors});
  }
  return files;
}

std::optional<StoredTensors> ModelSource::open_adapter() const {
  if (!adapter_files_) return {};
  check_adapter(model(), adapter_files_->tensors);
  return adapter_files_->tensors;
}

void ModelSource::describe_model(const Path& folder, DType dtype) const {
  Json config = *config_;
  set_stored_dtype(config, dtype);
  set_saved_class(config, model().config);
  config.erase(named_weights_key);
  write_json(folder / config_file, config);
  code_files_.write(folder);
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
  if (!front_.save_changed_tokenizer(tokenizer_folder_, folder)) tokenizer_files_.write(folder);
}

DType chosen_dtype(const Options& options) {
  return options.text("dtype") == name_of(DType::bfloat16) ? DType::bfloat16 : DType::float32;
}

}  // namespace longtune
