#include <cerrno>
#include <cstdio>
#include <nlohmann/json.hpp>

#include "commands/commands.h"
#include "core/error.h"
#include "core/text.h"
#include "explain/causes.h"
#include "explain/log.h"
#include "explain/model_shape.h"
#include "format/model_config.h"
#include "front/services.h"
#include "inputs/model_files.h"
#include "options/command_line.h"
#include "options/settings.h"
#include "options/settings_json.h"
#include "plan/cards.h"
#include "plan/hardware.h"
#include "session/planning.h"

namespace longtune::logs {
namespace {

// The model of a failed job, of which only the config is needed.
struct FoundModel {
  Json config;
  ModelShape shape;
  std::string_view taken_for;  // the public model whose shape is assumed
  bool is_a_lone_config = false;
};

// Where the hub's client would have put the config of this name.
Path cached_config(std::string name) {
  const Path home = folder_named_by("HF_HOME", cache_folder().parent_path() / "huggingface");
  const Path hub = folder_named_by("HF_HUB_CACHE", home / "hub");
  if (std::ranges::count(name, '/') > 1) return {};
  if (contains(name, "/")) name.replace(name.find('/'), 1, "--");
  const Path model = hub / ("models--" + name);
  std::error_code absent;
  if (!is_regular_file(model / "refs/main", absent)) return {};
  return model / "snapshots" / first_line(read_text(model / "refs/main")) / config_file;
}

FoundModel model_at(const Path& path, bool is_a_lone_config = false) {
  const Json config = read_json(path);
  return {config, read_shape({config, path.string()}), "", is_a_lone_config};
}

std::optional<FoundModel> model_on_this_machine(const std::string& name) {
  std::error_code absent;
  for (const Path& path : {Path{name} / config_file, cached_config(name)}) {
    if (is_regular_file(path, absent)) return model_at(path);
  }
  return {};
}

FoundModel model_of(const PublicModel& model) { return {model.config(), model.shape, model.name}; }

FoundModel model_from_option(const std::string& name, Hub& hub) {
  std::error_code absent;
  if (std::filesystem::is_regular_file(name, absent)) return model_at(name, true);
  if (std::filesystem::exists(name, absent)) return model_at(Path{name} / config_file);
  if (const auto found = model_on_this_machine(name)) return *found;
  // Another publisher's model with a similar name may have another vocabulary.
  const PublicModel* like = public_model_like(name);
  if (like != nullptr && name.starts_with(like->name.substr(0, like->name.find('/') + 1)))
    return model_of(*like);
  return model_at(locate(hub, {name}, Wanted::description) / config_file);
}

// A model that only the log names is never downloaded, and it is no error if it cannot be found.
std::optional<FoundModel> model_from_log(const std::string& name) {
  if (name.empty()) return {};
  try {
    if (auto found = model_on_this_machine(name)) return found;
  } catch (const Error&) {  // The table may still know it.
  }
  const PublicModel* like = public_model_like(name);
  return like == nullptr ? std::nullopt : std::optional{model_of(*like)};
}

// The search alone: choosing the fastest layout can take seconds, and is left to `plan`.
Search search_for(longtune::Settings job, const ModelSource& source, const Hardware& hardware) {
  job.model.dtype = DType::bfloat16;
  job.machine.threads = 1;
  const Workload workload = step_workload(job, nullptr, chosen_batch_size(job));
  return Search{Planning{job, source, chosen_task(job), workload, hardware}.request()};
}

// `arguments` are those of `longtune plan sft`.
Json plan_on(const Hardware& hardware, const Json& arguments, const Json& config,
             const Services& services) {
  constexpr Call plan_sft{.command = Command::sft, .plans = true};
  const longtune::Settings job = read_settings(plan_sft, arguments);
  const ModelSource source{job, services, config};
  const Search search = search_for(job, source, hardware);
  const bool fits = search.any_fits();
  Json plan{
      {"fits", fits},
      {"card", hardware.name},
      {"capacity_bytes", hardware.device_bytes},
      {"host_bytes", hardware.host_bytes},
      {"devices", hardware.device_count.devices},
      {"length", *job.data.max_length},
      {"use_peft", job.lora.enabled.value},
      {"longest_length", search.longest_length()},
      {"fits_with", nullptr},
      {"command", fits ? command_to_run(job, hardware.device_count, true) : command_to_plan(job)}};
  if (fits) return plan;
  const std::array<std::pair<const char*, Json>, 2> changes{
      {{"--offload disk", {{"offload", "disk"}}}, {"--use_peft", {{"use_peft", true}}}}};
  for (const auto& [words, change] : changes) {
    Json changed_arguments = arguments;
    changed_arguments.update(change);
    const longtune::Settings changed = read_settings(plan_sft, changed_arguments);
    const ModelSource changed_source{changed, services, config};
    if (!search_for(changed, changed_source, hardware).any_fits()) continue;
    plan["fits_with"] = words;
    plan["command"] = command_to_run(changed, hardware.device_count, true);
    break;
  }
  return plan;
}

Hardware hardware_of(const ExplainSettings& asked, const MemoryMessage& memory, int64_t devices) {
  const auto capacity = static_cast<int64_t>(memory.capacity.value_or(0));
  std::string name = asked.hardware.value_or("");
  if (name.empty()) {
    if (capacity == 0) refuse("The log does not show which GPU was used. Name it with --hardware.");
    const CardModel* card = card_holding(capacity);
    if (card == nullptr) {
      refuse("None of the GPUs that longtune knows has {} of memory. Name one with --hardware.",
             size_text(capacity));
    }
    name = card->name;
  }
  Hardware hardware = named_hardware(name);
  if (hardware.device_count.devices != devices)
    hardware = hardware.with(
        {devices, devices % usual_devices_a_host == 0 ? usual_devices_a_host : devices});
  if (!asked.hardware) hardware.device_bytes = capacity;
  return hardware;
}

// How longtune would run a failed job on the same cards. Refuses with the reason if it cannot say.
Json plan_for(const ExplainSettings& asked, const Settings& settings, const Diagnosis& diagnosis,
              const std::optional<FoundModel>& model, const Services& services) {
  constexpr int64_t usual_length = 2048;
  if (!model) refuse("The model's shape is not known. Give --model_name_or_path.");
  const Hardware hardware = hardware_of(asked, diagnosis.memory, *settings.devices);
  // A ? stands for letters that were not kept.
  const bool is_nameless = model->is_a_lone_config || contains(settings.model, "?");
  const std::optional<int64_t> length =
      settings.length ? settings.length : diagnosis.first.reading.length;
  Json job{{"model_name_or_path", is_nameless ? "MODEL" : settings.model},
           {"max_length", std::max<int64_t>(length.value_or(usual_length), 2)},
           {"per_device_train_batch_size", settings.batch.value_or(1)},
           {"devices", *settings.devices},
           {"hardware", hardware.option_text()}};
  if (settings.lora) job["use_peft"] = true;
  if (settings.lora && settings.quantized) job["load_in_4bit"] = true;
  Json plan = plan_on(hardware, job, model->config, services);
  plan["length_is_assumed"] = !length;
  return plan;
}

std::string plan_lines(const Json& plan) {
  const auto number = [&](const char* key) { return plan.at(key).get<int64_t>(); };
  std::string text = fmt::format(
      "  {} at {}{} {} on {} like the {} ({}), assuming {} of host RAM.",
      plan.at("use_peft") == true ? "LoRA" : "A full fine-tune",
      plan.at("length_is_assumed") == true ? "an assumed " : "", counted(number("length"), "token"),
      plan.at("fits") == true ? "fits" : "does not fit", counted(number("devices"), "GPU"),
      plan.at("card").get<std::string>(), size_text(number("capacity_bytes")),
      size_text(number("host_bytes")));
  if (number("longest_length") > 0)
    text += fmt::format("\n  The longest sample that fits has {}.",
                        counted(number("longest_length"), "token"));
  if (!plan.at("fits_with").is_null())
    text += fmt::format("\n  It fits with {}.", plan.at("fits_with").get<std::string>());

  return text + "\n    " + plan.at("command").get<std::string>();
}

constexpr int explain_format = 1;

// A pipe will do as well as a file.
Log log_at(const std::string& path) {
  const bool is_piped = path == "-";
  const std::unique_ptr<FILE, int (*)(FILE*)> opened{
      is_piped ? nullptr : std::fopen(path.c_str(), "rbe"), std::fclose};
  FILE* file = is_piped ? stdin : opened.get();
  const auto refuse_log = [&] {
    refuse("Cannot read the log {}: {}.", path, std::generic_category().message(errno));
  };
  if (file == nullptr) refuse_log();
  std::clearerr(file);
  return read_log([&](std::span<char> chunk) -> size_t {
    if (std::ferror(file) != 0 || std::feof(file) != 0) return 0;
    const size_t count = std::fread(chunk.data(), 1, chunk.size(), file);
    if (std::ferror(file) != 0 && errno != EINTR)
      refuse_log();  // A signal is the front's to handle.
    return count;
  });
}

void apply_options(Settings& settings, const ExplainSettings& asked) {
  if (asked.model) settings.model = *asked.model;
  if (asked.batch_per_device) settings.batch = asked.batch_per_device;
  if (asked.max_length) settings.length = asked.max_length;
  if (asked.uses_lora) settings.lora = *asked.uses_lora;
  std::optional<int64_t> devices = asked.devices;
  if (asked.hardware) {
    const std::string& cards = *asked.hardware;
    const int64_t count = named_hardware(cards).device_count.devices;
    if (!devices && (count > 1 || squeezed(cards).starts_with("1x"))) devices = count;
  }
  if (devices) settings.devices = devices;
  settings.devices_are_a_minimum = settings.devices_are_a_minimum && !devices;
}

std::string job_line(const Settings& settings, const std::optional<FoundModel>& model) {
  std::vector<std::string> parts;
  if (!settings.model.empty()) parts.push_back(shell_word(settings.model));
  if (model && !model->taken_for.empty() && model->taken_for != settings.model)
    parts.back() += fmt::format(" (with the shape of {})", model->taken_for);
  if (settings.batch) parts.push_back(fmt::format("batch {}", *settings.batch));
  if (settings.length) parts.push_back("up to " + counted(*settings.length, "token"));
  if (settings.lora) parts.emplace_back("LoRA");
  parts.push_back((settings.devices_are_a_minimum ? "at least " : "") +
                  counted(*settings.devices, "device"));
  return fmt::format("{}", fmt::join(parts, ", "));
}

std::string diagnosis_text(const Diagnosis& diagnosis) {
  const auto reading = [](std::string_view heading, const Explanation& one) {
    const bool is_unknown = one.reading.strength == strength::none;
    return fmt::format("{}: {}{}: {}.\n  {}\n", heading, one.cause,
                       is_unknown ? "" : fmt::format(" ({})", one.confidence()), one.summary,
                       fmt::join(one.reading.evidence, "\n  "));
  };
  std::string text = reading("Cause", diagnosis.first);
  if (diagnosis.second) text += reading("Second candidate", *diagnosis.second);
  if (diagnosis.first.reading.strength == strength::none)
    return text + fmt::format("Next:\n  {}", diagnosis.first.fix.front());
  return text + fmt::format("Would more GPUs help?\n  {}\nFix in your trainer:\n  {}",
                            diagnosis.first.more_gpus, fmt::join(diagnosis.first.fix, "\n  "));
}

Json explanation_json(const Explanation& one) {
  return {{"cause", one.cause},
          {"evidence", fmt::format("{}", fmt::join(one.reading.evidence, " "))},
          {"fix", fmt::format("{}", fmt::join(one.fix, " "))},
          {"summary", one.summary},
          {"confidence", one.confidence()},
          {"more_gpus", one.more_gpus}};
}

Json job_json(const Settings& settings) {
  return {{"model_name_or_path", settings.model.empty() ? Json{} : Json(settings.model)},
          {"per_device_train_batch_size", or_null(settings.batch)},
          {"max_length", or_null(settings.length)},
          {"devices", or_null(settings.devices)},
          {"use_peft", settings.lora}};
}

Json explain_log(const ExplainSettings& asked, const Services& services) {
  if (!asked.log) refuse("Name the log: longtune explain LOG, or - for standard input.");
  Log log = log_at(*asked.log);
  apply_options(log.settings, asked);
  const Settings& settings = log.settings;
  const std::optional<FoundModel> model = asked.model
                                              ? model_from_option(settings.model, services.hub)
                                              : model_from_log(settings.model);
  const Diagnosis diagnosis = diagnose(log, model ? std::optional{model->shape} : std::nullopt);

  Json report{{"format", explain_format}};
  report.update(explanation_json(diagnosis.first));
  report["second_reading"] = diagnosis.second ? explanation_json(*diagnosis.second) : Json{};
  report["job"] = job_json(settings);
  report["plan"] = report["no_plan"] = nullptr;
  std::string outlook;
  try {
    report["plan"] = plan_for(asked, settings, diagnosis, model, services);
    outlook = plan_lines(report["plan"]);
  } catch (const Error& error) {
    if (error.failure() != Failure::input) throw;
    report["no_plan"] = error.what();
    outlook = fmt::format("  No plan. {}", error.what());
  }
  services.reporter.say(diagnosis_text(diagnosis));
  if (!log.events.empty())
    services.reporter.say(fmt::format("The job's settings:\n  {}\nWith longtune:\n{}",
                                      job_line(settings, model), outlook));
  return report;
}

}  // namespace

}  // namespace longtune::logs

namespace longtune {

Json explain(const ExplainSettings& settings, const Services& services) {
  return logs::explain_log(settings, services);
}

}  // namespace longtune
