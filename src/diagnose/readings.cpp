#include "diagnose/readings.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "core/text.h"
#include "diagnose/tensor_sizes.h"

namespace longtune::logs {
namespace {

using strength::certain;
using strength::lead;
using strength::likely;
using strength::possible;

Site site_of(const Case& failure) { return failure.event.traceback.site; }

bool card_is_full(const Case& failure) {
  return failure.event.symptom == Symptom::allocator_full ||
         failure.event.symptom == Symptom::driver_full;
}

bool failed_at(const Case& failure, Site site) {
  return card_is_full(failure) && site_of(failure) == site;
}

// The traceback rules no tensor out.
bool site_is_open(const Case& failure) {
  return site_of(failure) == Site::unknown || site_of(failure) == Site::backward;
}

std::string where(const Case& failure, std::string_view doing) {
  std::string_view clue = failure.event.traceback.clue;
  if (clue.starts_with("in ")) clue.remove_prefix(3);
  if (clue.ends_with('(')) clue.remove_suffix(1);
  return fmt::format("The traceback ends {}: it shows \"{}\".", doing,
                     clue.substr(0, clue.find('"')));
}

// For an error whose words are the evidence.
Reading quoted(const Case& failure, Symptom symptom, int weight, std::string_view meaning) {
  if (failure.event.symptom != symptom) return {};
  return {weight, {fmt::format("The log says \"{}\": {}.", failure.event.phrase, meaning)}};
}

Reading strongest(std::initializer_list<Reading> readings) {
  return *std::ranges::max_element(readings, {}, &Reading::strength);
}

// With no model named, a size that the stated batch gives exactly for a public one still counts.
std::optional<Solution> solve_for_any_model(Activation tensor, Printed request, Stated stated) {
  if (std::has_single_bit(static_cast<uint64_t>(std::min(request.bytes, 1e18))))
    return {};  // It fits anything.
  for (const PublicModel& model : public_models()) {
    std::optional<Solution> found = solve(tensor, request, model.shape, stated);
    if (!found || found->match != Match::stated) continue;
    if (tensor != Activation::mask)
      found->arithmetic += fmt::format(", if the model is like {}", model.name);
    return found;
  }
  return {};
}

int strength_of(const Case& failure, Activation tensor, Match match, bool at_its_site) {
  // By Match: solved, within, round, stated.
  constexpr std::array at_site{likely + 5, likely + 6, likely + 15, certain + 5};
  constexpr std::array where_open{lead, lead + 5, possible + 15, likely + 15};
  constexpr std::array elsewhere{0, 0, lead, possible};
  const auto index = static_cast<size_t>(match);
  if (!failure.shape) return at_its_site ? likely + 15 : site_is_open(failure) ? possible + 20 : 0;
  if (at_its_site) return at_site.at(index);
  if (!site_is_open(failure)) return elsewhere.at(index);
  // Backward starts with the logits' gradient, when all activations are still alive. A model's own
  // forward, and an evaluation, end with the logits.
  const Traceback& traceback = failure.event.traceback;
  const bool is_near =
      site_of(failure) == Site::backward || traceback.ends_in_a_forward || traceback.evaluates;
  const bool is_usual = tensor == Activation::logits && is_near &&
                        (match == Match::within || !failure.settings.length);
  // Only a square could be so large.
  const Settings& stated = failure.settings;
  const bool is_beyond_logits = tensor == Activation::scores && match == Match::within &&
                                stated.batch && stated.length &&
                                failure.event.memory.request->bytes >
                                    8.0 * static_cast<double>(*stated.batch * *stated.length) *
                                        static_cast<double>(failure.shape->vocabulary);
  return std::max(where_open.at(index), is_usual || is_beyond_logits ? possible : 0);
}

Reading read_activation(const Case& failure, Activation tensor, std::optional<Site> own_site,
                        std::string_view doing) {
  const MemoryMessage& memory = failure.event.memory;
  const Settings& settings = failure.settings;
  const bool at_its_site = own_site && failed_at(failure, *own_site);
  const Stated stated{failure.event.traceback.evaluates ? settings.eval_batch : settings.batch,
                      settings.length};
  std::optional<Solution> found;
  if (memory.request && memory.request->bytes > 20 * mib) {
    if (failure.shape) {
      found = solve(tensor, *memory.request, *failure.shape, stated);
    } else if (!is_last_straw(memory)) {
      found = solve_for_any_model(tensor, *memory.request, stated);
    }
  }
  Reading reading{at_its_site ? likely : strength::none};
  if (found) {
    reading = {strength_of(failure, tensor, found->match, at_its_site), {found->arithmetic + "."}};
    if (stated.batch) reading.length = found->length;
    if (found->match < Match::stated && found->length != stated.length) {
      reading.evidence.push_back(
          stated.length ? fmt::format("The length is solved from the size; the limit was {}.",
                                      grouped(*stated.length))
                        : "The length is solved from the size.");
    }
    if (!stated.batch && tensor != Activation::logits && tensor != Activation::mlp)
      reading.evidence.emplace_back(
          "The batch is a guess: more samples, and shorter, are as large.");
  }
  if (at_its_site) reading.evidence.push_back(where(failure, doing));
  if (is_last_straw(memory)) {
    reading.strength = std::min(reading.strength - 25, possible + 15);
    reading.evidence.emplace_back(
        "The request is small: the card was already full, of weights and of other activations.");
  }
  return reading;
}

// What a device holds before any activation, and the sum in words.
std::pair<double, std::string> states_of(const Settings& settings, const ModelShape& shape) {
  const double parameters = shape.parameters();
  const auto devices = static_cast<double>(settings.devices.value_or(1));
  const int64_t stage = settings.fsdp ? 3 : settings.zero_stage.value_or(0);
  const auto share = [&](int64_t from_stage) { return stage >= from_stage ? 1 / devices : 1; };
  double each = (settings.quantized ? 0.5 : 2) * share(3);
  std::string_view what = settings.quantized ? "4-bit weights" : "16-bit weights";
  if (!settings.lora) {
    each += 2 * share(2) + (settings.offloads ? 0 : 12 * share(1));
    what = settings.offloads ? "weights and gradients"
                             : "weights, gradients and AdamW's state of a full fine-tune";
  }
  return {
      parameters * each,
      fmt::format("The {} take {} a device: {} parameters x {:.3g} bytes{}.", what,
                  bytes_text(parameters * each), grouped(std::llround(std::min(parameters, 1e18))),
                  each,
                  stage > 0 && devices > 1 ? fmt::format(", once sharded over {}", devices) : "")};
}

// The request as a piece of the model, or without one of a public model.
std::optional<std::string> piece_of_the_model(const Case& failure) {
  const std::optional<Printed>& request = failure.event.memory.request;
  const int64_t devices = failure.settings.devices.value_or(1);
  if (!request) return {};
  if (failure.shape) {
    const auto text = as_parameters(*request, *failure.shape, devices);
    return text ? *text + "." : text;
  }
  // Small or round sizes fit too many models to say anything.
  if (request->bytes < 512 * mib || std::fmod(request->bytes, 64 * mib) == 0) return {};
  for (const PublicModel& model : public_models()) {
    if (const auto text = as_parameters(*request, model.shape, devices))
      return fmt::format("{}, if the model is like {}.", *text, model.name);
  }
  return {};
}

}  // namespace

bool is_last_straw(const MemoryMessage& memory) {
  return memory.request &&
         memory.request->bytes < std::min(memory.capacity.value_or(12 * gib) / 50, 512 * mib);
}

Reading read_logits(const Case& failure) {
  if (failure.event.traceback.evaluates) return {};
  return read_activation(failure, Activation::logits, Site::logits, "at the logits or their loss");
}

Reading read_eval_logits(const Case& failure) {
  if (!failure.event.traceback.evaluates && !failed_at(failure, Site::predictions)) return {};
  if (!failed_at(failure, Site::predictions))
    return read_activation(failure, Activation::logits, Site::logits, "at an evaluation's logits");
  Reading reading{certain, {where(failure, "where evaluation collects every batch's outputs")}};
  const std::optional<Printed>& request = failure.event.memory.request;
  if (!request || !failure.shape) return reading;
  if (const auto found = solve(Activation::logits, *request, *failure.shape, {}))
    reading.evidence.insert(reading.evidence.begin(), found->arithmetic + ".");
  return reading;
}

Reading read_attention_scores(const Case& failure) {
  return read_activation(failure, Activation::scores, Site::scores, "in attention");
}

Reading read_attention_workspace(const Case& failure) {
  if (!site_is_open(failure)) return {};
  Reading reading = read_activation(failure, Activation::workspace, {}, "");
  if (site_of(failure) == Site::backward)
    reading.evidence.emplace_back("The traceback ends in backward.");
  return reading;
}

Reading read_attention_mask(const Case& failure) {
  if (site_of(failure) == Site::backward) return {};  // A mask has no gradient.
  Reading reading =
      read_activation(failure, Activation::mask, Site::mask, "where the mask is built");
  if (failure.shape && reading.length == failure.shape->hidden && site_of(failure) != Site::mask) {
    reading.strength = std::min(reading.strength, lead);
    reading.evidence.emplace_back("At this length, a hidden state is as large.");
  }
  return reading;
}

Reading read_mlp_activation(const Case& failure) {
  return read_activation(failure, Activation::mlp, Site::mlp, "in an MLP");
}

Reading read_model_states(const Case& failure) {
  const MemoryMessage& memory = failure.event.memory;
  if (failure.event.symptom != Symptom::allocator_full) return {};
  Reading reading;
  const auto add = [&](int weight, std::string sentence) {
    reading.strength = std::max(reading.strength, weight);
    reading.evidence.push_back(std::move(sentence));
  };
  const std::optional<std::string> piece = piece_of_the_model(failure);
  const bool may_be_weights = site_is_open(failure) || site_of(failure) == Site::weights;
  if (piece) {
    // A guessed model needs the user's word that weights are moved about.
    const bool is_credible = failure.shape || failure.settings.fsdp || failure.settings.deepspeed;
    add(may_be_weights && is_credible && !is_last_straw(memory) ? possible + 16 : lead, *piece);
  }
  if (site_of(failure) == Site::weights)
    add(likely + 12, where(failure, "where weights are loaded, cast or gathered"));
  if (!failure.shape || !memory.capacity) return reading;

  const auto [bytes, sum] = states_of(failure.settings, *failure.shape);
  const double share = bytes / *memory.capacity;
  const std::string sentence =
      fmt::format("{} The card has {}.", sum, bytes_text(*memory.capacity));
  const bool is_sharded = failure.settings.fsdp || failure.settings.deepspeed;
  if (share > 1 && piece && may_be_weights) {
    add(site_is_open(failure) ? likely + 10 : certain, sentence);
  } else if (share > 0.6 && is_last_straw(memory)) {
    const bool may_be_shared_further =
        is_sharded && (failure.settings.devices_are_a_minimum ||
                       (failure.settings.deepspeed && !failure.settings.zero_stage));
    add(share > 1 && !may_be_shared_further ? likely : possible + 18, sentence);
  } else if (share > 1 && (failure.settings.fsdp || failure.settings.zero_stage) &&
             !failure.settings.devices_are_a_minimum) {
    add(possible, sentence);
  } else if (share > 1 || reading.strength >= likely) {
    add(lead, sentence);
  }
  return reading;
}

Reading read_optimizer_step(const Case& failure) {
  if (!failed_at(failure, Site::optimizer)) return {};
  Reading reading{likely + 15};
  if (const auto piece = piece_of_the_model(failure))
    reading = {failure.shape ? certain + 2 : likely + 15, {*piece}};
  reading.evidence.push_back(
      where(failure, "in the optimizer, which makes its moments and temporaries in its step"));
  if (failure.shape && !failure.settings.lora)
    reading.evidence.push_back(states_of(failure.settings, *failure.shape).second);
  return reading;
}

Reading read_ddp_replica(const Case& failure) {
  if (!failed_at(failure, Site::replica)) return {};
  Reading reading{failure.event.memory.request ? certain : likely,
                  {where(failure, "where DDP gives each card a whole copy of the gradients")}};
  if (failure.shape && !failure.settings.lora) {
    const double parameters = std::min(failure.shape->parameters(), 1e18);
    reading.evidence.push_back(fmt::format(
        "{} = {} parameters x (2 + 2) bytes: 16-bit weights and that copy, on every card.",
        bytes_text(4 * parameters), grouped(std::llround(parameters))));
  }
  if (const auto piece = failure.shape ? piece_of_the_model(failure) : std::nullopt)
    reading.evidence.push_back("The request was " + *piece);
  return reading;
}

Reading read_other_process(const Case& failure) {
  const MemoryMessage& memory = failure.event.memory;
  if (failure.event.symptom == Symptom::driver_full) {
    if (site_of(failure) == Site::startup) {
      return {likely,
              {where(failure, "at the start, before any weight is on the card"),
               "There was no room even for CUDA's context, so the card was already full."}};
    }
    if (site_of(failure) != Site::weights) return {};
    return {possible + 10,
            {where(failure, "where weights first reach the card"),
             "The error is CUDA's own and names no size, as when a context finds no room."}};
  }
  const double others = memory.held_by_others().value_or(0);
  if (!memory.request || others < gib) return {};
  const double share = others / *memory.capacity;
  const bool would_have_fitted = *memory.free + others >= memory.request->bytes;
  int weight = share >= 0.3 ? certain + 6 : share >= 0.2 ? likely + 16 : possible + 10;
  if (!would_have_fitted) weight = share >= 0.2 ? possible : strength::none;
  if (share < 0.1) weight = would_have_fitted && share >= 0.05 ? lead + 10 : strength::none;
  return {weight,
          {fmt::format("{} = {} of capacity - {} free - {} of this process: held by someone else.",
                       bytes_text(others), bytes_text(*memory.capacity), bytes_text(*memory.free),
                       bytes_text(*memory.capacity - *memory.free - others)),
           fmt::format("With that free, the request for {} would {} fitted.",
                       bytes_text(memory.request->bytes),
                       would_have_fitted ? "have" : "still not have")}};
}

Reading read_fragmentation(const Case& failure) {
  const MemoryMessage& memory = failure.event.memory;
  if (!memory.request || !memory.reserved || !memory.allocated || !memory.capacity) return {};
  const double unused = *memory.reserved - *memory.allocated;
  const double request = memory.request->bytes;
  const double share = unused / *memory.capacity;
  // Some waste is normal, and a run that fails within it would have failed soon after.
  if (unused + memory.free.value_or(0) < request || share < (unused >= 4 * request ? 0.08 : 0.1))
    return {};
  const bool is_ample =
      (unused >= 2 * request && share >= 0.15) || (unused >= 4 * request && share >= 0.12);
  return {
      is_ample            ? likely + 8
      : unused >= request ? possible + 10
                          : possible,
      {fmt::format("{} = {} reserved - {} allocated: held by PyTorch and not in use.",
                   bytes_text(unused), bytes_text(*memory.reserved), bytes_text(*memory.allocated)),
       fmt::format("There was room for the request of {}, but not in one piece.",
                   bytes_text(request))}};
}

Reading read_bad_ordinal(const Case& failure) {
  Reading reading = strongest(
      {quoted(failure, Symptom::no_such_device, certain + 5,
              "a rank asked for a card that it cannot see"),
       quoted(failure, Symptom::shared_device, likely + 5, "two ranks took the same card")});
  if (failure.settings.devices > 1) {
    reading.evidence.push_back(
        fmt::format("At least {} ranks were started.", *failure.settings.devices));
  }
  return reading;
}

Reading read_device_busy(const Case& failure) {
  Reading reading = quoted(failure, Symptom::busy_device, certain + 5,
                           "the card is in exclusive mode and taken, or is out of order");
  if (site_of(failure) == Site::weights) {
    reading.evidence.push_back(
        where(failure, "where weights are loaded, which every rank tends to do on card 0"));
  }
  return reading;
}

Reading read_nccl_p2p(const Case& failure) {
  return strongest(
      {quoted(failure, Symptom::no_peer_access, certain + 5,
              "the cards cannot reach each other's memory"),
       quoted(failure, Symptom::peer_transport, possible + 5,
              "NCCL failed while it connected two cards directly"),
       quoted(failure, Symptom::first_collective_hung, possible + 5,
              "the very first exchange never ended, as when peer-to-peer is offered but broken")});
}

Reading read_host_ram(const Case& failure) {
  Reading reading =
      strongest({quoted(failure, Symptom::host_full, certain + 5, "the host had no memory left"),
                 quoted(failure, Symptom::killed, likely,
                        "that is SIGKILL, which the kernel sends when the host or a container is "
                        "out of memory")});
  if (failure.event.symptom == Symptom::driver_full && site_of(failure) == Site::pinning)
    reading = {likely,
               {where(failure, "where host memory is pinned, which takes none of the card's")}};
  if (failure.settings.offloads) reading.evidence.emplace_back("The run offloads to the host.");
  if (!failure.shape) return reading;
  const double parameters = std::min(failure.shape->parameters(), 1e18);
  const bool holds_states = failure.settings.offloads && !failure.settings.lora;
  const int64_t ranks = failure.settings.devices.value_or(1);
  const double bytes = parameters * static_cast<double>(holds_states ? 16 : 4 * ranks);
  reading.evidence.push_back(
      fmt::format("{} = {} parameters x {}.", bytes_text(bytes), grouped(std::llround(parameters)),
                  holds_states ? "16 bytes: the offloaded float32 weights, gradients and moments"
                               : fmt::format("4 bytes x {}, if each loads its own float32 copy",
                                             counted(ranks, "rank"))));
  return reading;
}

}  // namespace longtune::logs
