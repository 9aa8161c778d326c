#include <nlohmann/json.hpp>

#include "core/error.h"
#include "run/backends.h"
#include "run/commands.h"
#include "run/model_source.h"
#include "run/output_folder.h"
#include "train/weight_files.h"

namespace longtune {
namespace {

constexpr int64_t values_at_once = 1 << 22;

// Writes W + scale * B A for each adapted weight, and the others as they are, some rows at a time.
struct Merger {
  const Architecture& model;
  const StoredTensors& base;
  const StoredTensors& adapter;
  const StoredTensors& merged;

  void run(Device& device) const {
    for (const auto& [name, tensor] : merged.all()) {
      const Span all{0, tensor.size() / tensor.shape.back()};
      const int64_t step = std::max<int64_t>(values_at_once / tensor.shape.back(), 1);
      for (int64_t part = 0; part < divide_up(all.size(), step); ++part) {
        merge_rows(device, tensor, all.part(part, step));
      }
    }
  }

  void merge_rows(Device& device, const StoredTensor& out, Span rows) const {
    Scope scope{device.arena(Space::device)};
    const auto read = [&](const StoredTensor& stored, Span span) {
      const int64_t columns = stored.shape.back();
      const Tensor tensor = scope.take(stored.name, DType::float32, span.size(), columns);
      read_into(device, tensor, stored, span.begin * columns);
      return tensor;
    };
    const Tensor weight = read(base.at(out.name, out.shape), rows);
    const auto down = adapter.all().find(std::string{adapter_prefix} + lora_name(out.name, 'A'));
    if (out.shape.size() == 2 && down != adapter.all().end()) {
      const StoredTensor& up =
          adapter.all().at(std::string{adapter_prefix} + lora_name(out.name, 'B'));
      device.kernels().gemm(weight, read(up, rows), read(down->second, {0, model.lora->rank}),
                            Write::add, model.lora->scale());
    }
    write_from(device, out, weight, rows.begin * weight.columns());
  }
};

void write_merged(const Merger& merger, Backend& backend) {
  Rehearsal rehearsal{backend.traits()};
  Device counting{rehearsal, {}};
  merger.run(counting);
  Device device{backend, counting.peak().bytes()};
  merger.run(device);
}

}  // namespace

Json merge(const Options& options, Front& front) {
  if (!options.has("adapter")) refuse("Name the adapter to merge with --adapter.");
  ModelSource source{options, front};
  OutputFolder output{options, source.folders(), Team{no_network()}};
  const StoredTensors base = source.open_model();
  const std::optional<StoredTensors> adapter = source.open_adapter();
  const DType dtype = chosen_dtype(options);

  std::vector<StoredTensor> entries;
  source.model().each_weight([&](const WeightTable& table, int64_t stage, const Weight& weight) {
    if (weight.origin != Origin::model) return;
    entries.push_back({table.stored_name(stage, weight), dtype, weight.shape});
  });
  output.claim(0);
  output.save_result([&](const Path& folder) {
    const StoredTensors merged = StoredTensors::create(draft_of(folder / model_file), entries);
    write_merged({source.model(), base, *adapter, merged}, *open_backend(options, front));
    publish(folder / model_file);
    source.describe_model(folder, dtype);
  });
  front.say(fmt::format("Saved the merged model in {}.", output.path().string()));
  return {{"output_dir", output.path().string()}};
}

}  // namespace longtune
