#include "train/round.h"

#include <fstream>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "format/json.h"

namespace longtune {

constexpr int round_format = 1;

// The checkpoint's checksums have been verified, so only a file that is missing can fail here.
Round read_round(const Path& path) try {
  const Json json = Json::from_cbor(std::ifstream{path, std::ios::binary});
  if (json.at("format") != round_format)
    refuse("{} is of a newer longtune than this one. Upgrade it.", path.string());
  Round round{.completions = {},
              .metrics = json.at("metrics").get<Metrics>(),
              .temperature = json.at("temperature").get<double>()};
  for (const Json& stored : json.at("completions")) {
    Round::Completion& completion = round.completions.emplace_back();
    stored.at("ids").get_to(completion.ids);
    stored.at("ended").get_to(completion.ended);
    stored.at("advantage").get_to(completion.advantage);
    stored.at("old").get_to(completion.old);
    stored.at("reference").get_to(completion.reference);
  }
  return round;
} catch (const Json::exception&) {
  refuse("{} is missing or damaged. Resume from another checkpoint.", path.string());
}

void write_round(const Path& path, const Round& round) {
  Json json{
      {"format", round_format}, {"metrics", round.metrics}, {"temperature", round.temperature}};
  for (const Round::Completion& completion : round.completions) {
    json["completions"].push_back({{"ids", completion.ids},
                                   {"ended", completion.ended},
                                   {"advantage", completion.advantage},
                                   {"old", completion.old},
                                   {"reference", completion.reference}});
  }
  write_text(path, bytes_in(Json::to_cbor(json)));
}

}  // namespace longtune
