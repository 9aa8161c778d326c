#include "inputs/model_source.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/random.h"
#include "core/text.h"
#include "format/quantized/checkpoints.h"
#include "format/replaced_weights.h"
#include "format/tokenizer_files.h"
#include "inputs/model_options.h"
#include "model/weight_check.h"

namespace longtune {
namespace {

ModelUse use_in(const Settings& settings) {
  const Call call = settings.call;
  return {.trains = call.is_among(training),
          .needs_causal = !call.is_among(embedding | set_of(Command::merge)),
          .trusts_code = settings.model.trust_remote_code};
}

// The first few names, and how many more there are.
std::string some_of(const std::vector<std::string>& names) {
  constexpr int64_t most = 12;
  const int64_t count = std::min<int64_t>(std::ssize(names), most);
  const int64_t others = std::ssize(names) - count;
  return fmt::format("{}{}", fmt::join(names.begin(), names.begin() + count, ", "),
                     others > 0 ? fmt::format(" and {} more", grouped(others)) : "");
}

}  // namespace

ModelSource::AdapterFiles::AdapterFiles(Hub& hub, const Path& path)
    : folder(path), config(path), tensors(open_adapter_weights(hub, path)) {}

ModelSource::ModelSource(const Settings& settings, const Services& services)
    : services_(services),
      merges_(settings.command() == Command::merge),
      named_model_(settings.model.name),
      named_adapter_(settings.model.adapter) {
  if (const std::optional<Path> folder = adapter_named_as_model(settings.model, services.hub)) {
    read_adapter(*folder);
    services.reporter.say(
        fmt::format("{} is an adapter, and is taken as --adapter. Its model is {}.",
                    *settings.model.name, shown(adapter_.base_model)));
    find_merged_adapter(settings);
  } else {
    find_adapter(settings);
    if (settings.model.name) set_base_model(named_model(settings.model));
    find_merged_adapter(settings);
    // These two also apply to a model that an adapter names.
    if (settings.model.revision) adapter_.base_revision = *settings.model.revision;
    if (settings.model.subfolder) extras_.subfolder = *settings.model.subfolder;
  }
  const Path path = find_model(settings);
  tokenizer_folder_ = folder_;
  // The adapter's folder comes last, so its own tokenizer wins.
  for (const Path& folder : folders()) take_tokenizer_from(folder);

  ModelConfig config = read_config(path, settings);
  services.tokenizer.set_model_type(Fields{*config_, path.string()}.text("model_type", ""));
  if (!settings.call.plans) tokenizer_fingerprint_ = fingerprint_of_tokenizer(tokenizer_folder_);
  fit_adapters(config, settings);
  fit_vocabulary(config, settings);
  keep_files_to_save(settings);
  longest_text_ = settings.data.max_length.value_or(config.trained_positions);
  if (merges_ && extras_.encoding)
    longest_text_ = extras_.encoding->recorded_length.value_or(longest_text_);
  choose_encoding(settings);
  config.bidirectional = extras_.encoding && extras_.encoding->bidirectional;
  if (settings.pools()) config.pooling = extras_.encoding->pooling;
  choose_storage(config, settings);
  build_model(config);
  // TRL's adapters hold a new EOS token only in their tokenizer.
  if (merges_ && learns_tokens_) {
    if (const auto end = services.tokenizer.end_token(tokenizer_folder_))
      learn_to_stop_at({&*end, 1});
  }
}

void ModelSource::choose_storage(const ModelConfig& config, const Settings& settings) {
  adapter_was_quantized_ = extras_.four_bit.has_value();
  quantization_.review(settings, !adapter_.lora.targets.empty(), extras_.four_bit,
                       services_.reporter);
  extras_.four_bit = quantization_.in_use();
  storage_ = storage_of(config, nullptr);
  if (folder_.empty()) return;
  try {
    std::vector<std::string> left_out;
    const StoredTensors files = viewed(open_safetensors(folder_, *config_),
                                       {stored_ends_.applied_to(config), {}}, left_out);
    storage_ = storage_of(config, &files);
  } catch (const Error&) {  // A plan needs no weights, and `open_model` reports what is wrong.
    return;
  }
}

WeightStorage ModelSource::storage_of(const ModelConfig& config, const StoredTensors* files) const {
  WeightStorage storage = quantization_.storage_of(config, files);
  if (!extras_.merged_adapter.empty() || frozen_ends()) storage.dtype = DType::float32;
  return storage;
}

StoredTensors ModelSource::viewed(const StoredTensors& files, const Architecture& model,
                                  std::vector<std::string>& left_out) const {
  return as_causal_model(model, with_quantized_weights(files, quantization_.checkpoint()),
                         left_out);
}

void ModelSource::build_model(const ModelConfig& config) {
  const bool has_lora = !adapter_.lora.targets.empty();
  model_.emplace(config, has_lora ? std::optional{adapter_.lora} : std::nullopt, storage_.rule());
}

ModelSource::ModelSource(const Settings& settings, const Services& services, const Json& config)
    : services_(services), is_a_lone_config_(true), config_(std::make_shared<Json>(config)) {
  ModelConfig model = read_model_config({config, std::string{config_file}});
  quantization_ = {settings.model, {config, std::string{config_file}}, false};
  fit_adapters(model, settings);
  fit_vocabulary(model, settings);
  choose_storage(model, settings);
  build_model(model);
}

void ModelSource::find_adapter(const Settings& settings) {
  if (settings.model.adapter) {
    read_adapter(locate(services_.hub, {.name = *settings.model.adapter}, Wanted::adapter));
  } else if (!settings.lora.enabled.value && !settings.lora.enabled.given &&
             (settings.lora.rank.given || settings.lora.targets.given ||
              !settings.lora.modules_to_save.empty() || settings.lora.token_indices)) {
    services_.reporter.say(
        "Without --use_peft the LoRA options have no effect: the whole model is trained.");
  }
}

void ModelSource::read_adapter(const Path& folder) {
  const PeftConfig& config = adapter_files_.emplace(services_.hub, folder).config;
  extras_ = read_extras(folder);
  set_base_model({.name = config.base_model(),
                  .revision = config.base_revision(),
                  .subfolder = extras_.subfolder});
}

void ModelSource::find_merged_adapter(const Settings& settings) {
  std::string& name = extras_.merged_adapter;
  if (settings.model.merged_adapter) name = *settings.model.merged_adapter;
  if (name.empty() || (settings.call.plans && !adapter_.base_model.empty())) return;
  if (!settings.model.merged_adapter && Path{name}.is_absolute() && !exists(Path{name})) {
    refuse(
        "{} was trained on top of the adapter {}, which no longer exists. Give its new path with "
        "--peft_model_name_or_path.",
        adapter_files_->folder.string(), name);
  }
  const Path folder = locate(services_.hub, {.name = name}, Wanted::adapter);
  if (folder == name) name = canonical(folder).string();
  const PeftConfig& merged = merged_files_.emplace(services_.hub, folder).config;
  const Extras recorded = read_extras(folder);
  if (!recorded.merged_adapter.empty()) {
    refuse(
        "{} was itself trained on top of another adapter. Turn it into a model with longtune merge "
        "first.",
        name);
  }
  if (adapter_.base_model.empty()) {
    set_base_model({.name = merged.base_model(),
                    .revision = merged.base_revision(),
                    .subfolder = recorded.subfolder});
  }
  if (extras_.rope_scaling.empty()) extras_.rope_scaling = recorded.rope_scaling;
  if (!extras_.encoding) extras_.encoding = recorded.encoding;
}

ModelAddress ModelSource::base_model() const {
  return {.name = adapter_.base_model,
          .revision = adapter_.base_revision,
          .subfolder = extras_.subfolder};
}

void ModelSource::set_base_model(ModelAddress address) {
  adapter_.base_model = std::move(address.name);
  adapter_.base_revision = std::move(address.revision);
  extras_.subfolder = std::move(address.subfolder);
}

// Returns the path of the model's config.
Path ModelSource::find_model(const Settings& settings) {
  if (adapter_.base_model.empty()) refuse("Name the model with --model_name_or_path.");
  const Path found = locate(services_.hub, base_model(), Wanted::description);
  Path path = config_path(found, settings.call);
  is_a_lone_config_ = path == found;
  folder_ = absolute(path).parent_path();
  // An adapter must find a local model again from any working directory.
  if (base_model().is_local())
    set_base_model({.name = canonical(folder_).string(), .revision = adapter_.base_revision});
  const auto lies_here = [&](const std::optional<AdapterFiles>& files) {
    return files && equivalent(files->folder, folder_);
  };
  if (!is_a_lone_config_ && exists(folder_ / adapter_config_file) && !lies_here(adapter_files_) &&
      !lies_here(merged_files_)) {
    services_.reporter.say(
        "The model's own weights are used. The adapter beside them, which Transformers would "
        "apply, is ignored unless you give that folder as --adapter.");
  }
  if (!extras_.encoding && !is_a_lone_config_) extras_.encoding = read_extras(folder_).encoding;
  return path;
}

ModelConfig ModelSource::read_config(const Path& path, const Settings& settings) {
  config_ = std::make_shared<Json>(read_json(path));
  const Fields fields{*config_, path.string()};
  if (settings.model.rope_scaling) extras_.rope_scaling = json_text(*settings.model.rope_scaling);
  if (!extras_.rope_scaling.empty()) {
    const bool replaces = has_rotary_scaling(fields);
    const std::string source =
        settings.model.rope_scaling
            ? "--rope_scaling"
            : fmt::format("The rope_scaling in the adapter's {}", extras_file);
    *config_ = with_asked_scaling(fields, {Json::parse(extras_.rope_scaling), source});
    if (replaces)
      services_.reporter.say(
          "--rope_scaling replaces the rotary scaling that the model was trained with.");
  }
  quantization_ = {settings.model, fields, !extras_.merged_adapter.empty()};
  ModelConfig model = read_model_config(fields, use_in(settings));
  if (!model.ignored.empty()) {
    warn(fmt::format("{}: longtune ignores {}, as Transformers does for this model_type.",
                     path.string(), some_of(model.ignored)));
  }
  return model;
}

void ModelSource::fit_adapters(const ModelConfig& model, const Settings& settings) {
  const LoraSites sites = Architecture{model, {}}.lora_sites();
  std::vector<std::string> warnings;
  if (adapter_files_) {
    adapter_.lora = adapter_files_->config.lora_on(sites, adapter_files_->tensors, warnings);
    reconcile(adapter_.lora, settings.lora, sites);
  } else if (settings.lora.enabled.value) {
    adapter_.lora = chosen_lora(settings.lora, sites);
  }
  if (merged_files_)
    merged_lora_ = merged_files_->config.lora_on(sites, merged_files_->tensors, warnings);
  for (const std::string& warning : warnings) warn(warning);
}

void ModelSource::fit_vocabulary(ModelConfig& model, const Settings& settings) {
  VocabularyChange change{model, settings, services_,
                          is_a_lone_config_ ? std::nullopt : std::optional{tokenizer_folder_}};
  stored_ends_ = change.shape();
  if (merged_files_) change.follow(merged_lora_, merged_files_->config, merged_files_->tensors);
  merged_ends_ = change.shape();
  if (adapter_files_) {
    change.follow(adapter_.lora, adapter_files_->config, adapter_files_->tensors);
    change.go_on_with(adapter_.lora);
  } else if (settings.lora.enabled.value) {
    change.start(adapter_.lora);
  } else {
    change.train_fully();
  }
  special_tokens_ = settings.model.special_tokens;
  learns_tokens_ = change.adds_tokens() || adapter_.lora.beside.changes_an_end();
  change.shape().write(*config_, stored_ends_);
  model = change.shape().applied_to(std::move(model));
}

std::optional<StoredAdapter> ModelSource::frozen_ends() const {
  return adapter_files_ ? frozen_ends_of({adapter_.lora, adapter_files_->tensors}) : std::nullopt;
}

int64_t ModelSource::bytes_saved_along() const {
  const std::optional<Lora>& lora = model().lora;
  int64_t values = 0;
  if (const std::optional<StoredAdapter> ends = frozen_ends()) {
    for (const auto& item : ends->tensors.all()) values += item.second.size();
  }
  if (lora && lora->beside.saves_a_tied_copy()) values += model().embedding().matrix().whole_size();
  return values * size_of(DType::float32);
}

void ModelSource::keep_files_to_save(const Settings& settings) {
  const bool saves =
      merges_ || (settings.call.is_among(training) && !settings.call.plans && !settings.previews);
  if (!saves || services_.cluster.rank().index > 0) return;
  tokenizer_files_.keep(tokenizer_folder_, is_tokenizer_file);
  // The custom code that the config names is copied, and never run.
  if (config_->contains("auto_map"))
    code_files_.keep(folder_, [](const Path& file) { return file.extension() == ".py"; });
}

void ModelSource::warn(const std::string& text) const {
  if (services_.cluster.rank().index == 0) services_.reporter.warn(text);
}

void ModelSource::choose_encoding(const Settings& settings) {
  std::optional<Encoding>& encoding = extras_.encoding;
  if (settings.call.is_among(embedding)) {
    const std::array names{adapter_.base_model, settings.model.name.value_or(""),
                           Fields{*config_, std::string{config_file}}.text("_name_or_path", "")};
    encoding = chosen_encoding(settings.encoder, encoding.value_or(Encoding{}), names);
    Settings with_template = settings;
    with_template.encoder.text_template = encoding->text_template;
    services_.control.begin(with_template);
    if (settings.pools())
      services_.reporter.say(fmt::format("The encoder has {}.", encoding->text()));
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
    services_.reporter.say(
        fmt::format("Answers end with token {}, at which the model does not stop yet. The saved {} "
                    "adds it to {}.",
                    token, generation_config_file, stop_tokens_key));
  }
}

std::string ModelSource::method() const {
  const std::optional<Lora>& lora = model().lora;
  std::string text = lora ? lora->text() : "full fine-tuning";
  if (const std::optional<FourBitRule> rule = quantization_.on_load())
    text += fmt::format(", with {}", rule->options());
  if (special_tokens_.empty()) return text;
  return fmt::format("{}, with {} of --additional_special_tokens (fingerprint {:016x})", text,
                     std::ssize(special_tokens_), derive(0, json_text(special_tokens_)));
}

std::vector<Path> ModelSource::folders() const {
  std::vector<Path> paths{folder_};
  if (merged_files_) paths.push_back(merged_files_->folder);
  if (adapter_files_) paths.push_back(adapter_files_->folder);
  std::erase_if(paths, [](const Path& path) { return !exists(path); });
  return paths;
}

bool ModelSource::involves_quantization() const {
  return quantization_.in_use() || quantization_.checkpoint() || adapter_was_quantized_;
}

void ModelSource::hold_model() {
  held_ = open_model();
  held_fingerprint_ = held_->fingerprint();
}

ModelSource ModelSource::for_stage(const Settings& settings) const {
  const bool has_new_adapter = settings.model.adapter != named_adapter_;
  if (!has_new_adapter && settings.model.name != named_model_) return {settings, services_};
  ModelSource stage = *this;
  if (has_new_adapter) {
    const Path folder = *settings.model.adapter;
    stage.adapter_files_.emplace(services_.hub, folder);
    stage.fit_adapters(model().config, settings);
    stage.adapter_.lora.beside = adapter_.lora.beside;  // An earlier stage has trained it.
    stage.take_tokenizer_from(folder);
    if (stage.tokenizer_folder_ == folder)
      stage.tokenizer_fingerprint_ = fingerprint_of_tokenizer(folder);
  } else if (!adapter_files_ && !settings.lora.enabled.value) {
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
  folder_ = locate(services_.hub, base_model(), Wanted::model);
  std::vector<std::string> left_out;
  const auto stored = [&] { return Architecture{stored_ends_.applied_to(model().config), {}}; };
  StoredModel files{
      viewed(open_model_weights(services_.hub, folder_, *config_), stored(), left_out)};
  if (merges_ && lacks_head(stored(), files.tensors)) {  // Then the result has none either.
    ModelConfig headless = model().config;
    headless.pooling = Pooling::mean;
    build_model(headless);
  }
  check_model(stored(), files.tensors);
  if (stored_ends_.tied && !model().config.tied_embeddings)
    files.tensors = with_own_head(files.tensors);
  if (!left_out.empty()) {
    warn(
        fmt::format("{} also holds {}, outside the language model. That is neither used nor saved.",
                    folder_.string(), some_of(left_out)));
  }
  files.four_bit = quantization_.on_load();
  if (WeightStorage found = storage_of(model().config, &files.tensors); found != storage_) {
    storage_ = std::move(found);
    build_model(ModelConfig{model().config});
  }
  if (merged_files_) {
    check_adapter({merged_ends_.applied_to(model().config), merged_lora_}, merged_files_->tensors);
    files.merged.push_back({merged_lora_, merged_files_->tensors});
  }
  if (std::optional<StoredAdapter> ends = frozen_ends()) files.merged.push_back(std::move(*ends));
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
  config.erase(quantization_key);
  write_json(folder / config_file, config);
  code_files_.write(folder);
  write_extras(folder, {.encoding = extras_.encoding}, longest_text_);
  save_tokenizer(folder);
  if (learns_tokens_) copy_stop_tokens(folder);
}

void ModelSource::describe_adapter(const Path& folder) const {
  write_adapter_config(folder, adapter_);
  write_extras(folder, extras_, longest_text_);
  save_tokenizer(folder);
}

// The generation config goes with the tokenizer, since it says which tokens end an answer.
void ModelSource::save_tokenizer(const Path& folder) const {
  if (!generation_config_.empty()) write_text(folder / generation_config_file, generation_config_);
  if (!services_.tokenizer.save_changed_tokenizer(tokenizer_folder_, folder))
    tokenizer_files_.write(folder);
}

}  // namespace longtune
