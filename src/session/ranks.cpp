#include "session/ranks.h"

#include <nlohmann/json.hpp>

#include "backend/shared_library.h"
#include "core/random.h"
#include "parallel/host_collectives.h"

namespace longtune {
namespace {

// Hosts are started one by one, and ranks that disagree would wait for each other for ever. Paths,
// memory and threads may differ.
void check_agreement(const Options& options, const HostCollectives& collectives) {
  std::vector<std::string_view> names;
  std::vector<uint64_t> own;
  for (const Option* option : options_of(options.call())) {
    if (option->type == Type::text || option->type == Type::size || option->name == "threads" ||
        option->name == "dataset_mixer")
      continue;
    names.push_back(option->name);
    own.push_back(derive(0, json_text(options.at(option->name))));
  }
  std::vector<uint64_t> first = own;
  collectives.broadcast(first);
  const auto differing = std::mismatch(own.begin(), own.end(), first.begin(), first.end()).first;
  if (differing == own.end()) return;
  refuse("Rank {} has another --{} than rank 0. Give every host the same command.",
         collectives.rank().index, names[static_cast<size_t>(differing - own.begin())]);
}

}  // namespace

Json run_on_this_rank(RankCommand& command, const Options& options, Front& front,
                      const std::optional<TimeLimit>& limit) {
  const Rank rank = front.rank();
  if (rank.count == 1) return command(options, front, no_network());

  const std::string group = front.open_group();
  const SharedLibrary library{front.torch_library()};
  using Name = const std::string&;
  Watchdog watchdog{std::unique_ptr<SharedStore>{
                        library.function<SharedStore*(Name)>("longtune_make_shared_store")(group)},
                    rank, limit};
  const auto settle = [&](const Error& own) {
    const Watchdog::Verdict verdict = watchdog.settle(own);
    if (!verdict.ours_to_show) front.error_is_shown();
    return verdict.error;
  };
  std::unique_ptr<Network> network;
  try {
    front.connect_group();
    network.reset(library.function<Network*(Name, Rank, int)>("longtune_make_network")(
        group, rank, static_cast<int>(options.integer("card"))));
    const HostCollectives collectives{*network};
    check_agreement(options, collectives);
    Json result = command(options, front, *network);
    collectives.meet();
    return result;
  } catch (const Error& error) {
    throw settle(error);
  } catch (const std::filesystem::filesystem_error& error) {
    throw settle(as_error(error));
  } catch (const std::exception& error) {
    throw settle({Failure::run, fmt::format("Rank {} failed: {}", rank.index, error.what())});
  }
}

}  // namespace longtune
