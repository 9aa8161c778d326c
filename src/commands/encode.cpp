#include <cmath>
#include <nlohmann/json.hpp>

#include "commands/commands.h"
#include "core/random.h"
#include "core/text.h"
#include "format/vector_file.h"
#include "outputs/meter.h"
#include "plan/report.h"
#include "session/planning.h"
#include "session/rank_context.h"

namespace longtune {
namespace {

// Of all that the vectors depend on.
uint64_t key_of(const Dataset& texts, const ModelSource& source, const PlannedModel& files,
                DType dtype) {
  uint64_t key = derive(texts.fingerprint(), files.weights.fingerprint());
  if (files.adapter) key = derive(derive(key, files.adapter->fingerprint()), source.method());
  return derive(
      key, json_text(source.config()) + source.encoding()->text() + std::string{name_of(dtype)});
}

// Only the leader has the file.
void encode_all(const Dataset& texts, int64_t batch_size, ModelRunner& model,
                const std::optional<VectorFile>& file, const Services& services) {
  const HostCollectives collectives = model.collectives();
  int64_t done =
      collectives.share(file ? file->rows_written() : 0).front() / batch_size * batch_size;
  if (done > 0)
    services.reporter.say(fmt::format("An earlier run had encoded {}.", counted(done, "row")));
  services.control.catch_stop_signals();
  model.let_stop([&] {
    if (!collectives.any(services.control.stop_requested())) return;
    fail(Failure::stopped, "Stopped, with {} of {} kept. To go on, run the same command again.",
         grouped(done), counted(texts.units(), "vector"));
  });
  Order order{{{0, texts.units()}}, batch_size, std::nullopt};
  Meter meter{services.reporter, "Encoded", done, texts.units()};
  for (int64_t tokens = 0; done < texts.units();) {
    const std::vector<Sample> samples = texts.samples_of(order.units_of(done / batch_size + 1));
    model.trainer().evaluate(samples, [&](auto /*gradients*/, std::span<const double> vectors) {
      if (!std::ranges::all_of(vectors, [](double value) { return std::isfinite(value); }))
        fail(Failure::run, "The model's vectors are not finite. Check its weights.");
      if (file) file->write(done, vectors);
      return 0.0;
    });
    done += std::ssize(samples);
    tokens += all_tokens(samples);
    meter.show(done, tokens);
  }
  model.let_stop({});
}

}  // namespace

Json encode(const Settings& settings, const Services& services, Network& network) {
  if (!settings.output.file) refuse("Name a file for the vectors with --output_file.");
  RankContext rank_context{services, network};
  const HostCollectives collectives = rank_context.collectives();
  const Path path = *settings.output.file;
  if (collectives.leads()) VectorFile::check_place(path);
  ModelSource source{settings, services};
  const std::optional<RunData> data = read_data(settings, source, services, collectives);
  if (!data) refuse("Name the texts with --dataset_name.");
  const Dataset& texts = data->training;
  const int64_t batch_size = chosen_batch_size(settings);
  const int64_t width = source.model().config.hidden;

  const Planning planning{settings, source, step_demand(settings, &*data, batch_size),
                          rank_context.hardware(settings)};
  const PlannedModel planned_model = plan_and_open(planning, source, services.reporter);
  std::optional<VectorFile> file;
  if (collectives.leads()) {
    create_directories(absolute(path).parent_path());
    file.emplace(path, texts.units(), width,
                 key_of(texts, source, planned_model, *settings.model.dtype));
  }
  const std::unique_ptr<Device> device = rank_context.take_memory(settings, planned_model.plan);
  const Job job = planning.job();
  ModelRunner model{*device, job, planned_model.plan.chosen.layout};
  planned_model.load(model.weights());
  encode_all(texts, batch_size, model, file, services);
  if (file) file->finish();
  services.reporter.say(fmt::format("Saved {} of {} values in {}.",
                                    counted(texts.units(), "vector"), grouped(width),
                                    path.string()));
  return {{"output_file", path.string()},
          {"rows", texts.units()},
          {"plan", plan_json(planned_model.plan, source.model())},
          {"measured", rank_context.measured(*device)}};
}

}  // namespace longtune
