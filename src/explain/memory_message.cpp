#include "explain/memory_message.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>

#include "core/text.h"
#include "explain/log_excerpt.h"

namespace longtune::logs {
namespace {

// PyTorch's caching allocator prints the size of the block that it requested, not of the tensor.
double block_for(double tensor_bytes) { return std::ceil(tensor_bytes / (2 * mib)) * 2 * mib; }

// A size, with the text on either side.
struct Figure {
  Printed size;
  std::string_view before;
  std::string_view after;
};

std::vector<Figure> figures_in(std::string_view text) {
  constexpr std::array<std::pair<std::string_view, double>, 5> units{
      {{"bytes", 1}, {"kib", 1024}, {"mib", mib}, {"gib", gib}, {"tib", 1024 * gib}}};
  constexpr double absurd = 1e18;  // Where the driver has no figure, PyTorch prints 2^64.
  std::vector<Figure> figures;
  for (size_t at = 0; at < text.size(); ++at) {
    if (!is_digit(text[at])) continue;
    double number = absurd;
    const char* end =
        std::from_chars(text.data() + at, text.end(), number, std::chars_format::fixed).ptr;
    const std::string_view digits{text.data() + at, end};
    const std::string_view rest{end, text.end()};
    const size_t point = digits.find('.');
    const size_t decimals = point == std::string_view::npos ? 0 : digits.size() - point - 1;
    for (const auto& [name, unit] : units) {
      if (!rest.starts_with(name) || number * unit >= absurd) continue;
      const double error = unit / 2 / std::pow(10, decimals);
      figures.push_back({{number * unit, error}, text.substr(0, at), rest.substr(name.size())});
    }
    at += digits.size() - 1;
  }
  return figures;
}

std::optional<int> gpu_in(std::string_view text) {
  for (const std::string_view lead : {"(gpu", ".gpu", "ondevice"}) {
    const size_t at = text.find(lead);
    if (at == std::string_view::npos) continue;
    uint8_t gpu = 0;
    if (std::from_chars(text.data() + at + lead.size(), text.end(), gpu).ec == std::errc{})
      return gpu;
  }
  return {};
}

}  // namespace

std::string bytes_text(double bytes) {
  return size_text(std::llround(std::clamp(bytes, 0., 4e18)));
}

// The asynchronous allocator prints the tensor's own size.
bool Printed::matches(double tensor_bytes) const {
  return std::abs(block_for(tensor_bytes) - bytes) <= error ||
         std::abs(tensor_bytes - bytes) <= error;
}

bool Printed::exceeds(double tensor_bytes) const {
  return tensor_bytes < bytes && !matches(tensor_bytes);
}

std::optional<double> MemoryMessage::held_by_others() const {
  constexpr double context_bytes = 1.25 * gib;  // with the libraries' and NCCL's own buffers
  if (!capacity || !free) return {};
  // The process holds at least what PyTorch has reserved, even if the driver reports less.
  const double least = std::max(reserved.value_or(allocated.value_or(0)) * 0.99, mib);
  double own = own_process.value_or(0);
  if (own < least && reserved) {
    // The failed process is the listed one that holds slightly more than PyTorch reserved.
    std::vector<double> likely_ours = processes;
    std::erase_if(likely_ours, [&](double listed) {
      return listed < least || listed > *reserved + 4 * context_bytes;
    });
    own = likely_ours.empty() ? *reserved + context_bytes : std::ranges::min(likely_ours);
  }
  if (own < least && !processes.empty()) own = std::ranges::max(processes);
  if (own < least) return {};
  return std::max(*capacity - *free - own, 0.);
}

MemoryMessage read_memory_message(std::string_view text) {
  MemoryMessage message{.gpu = gpu_in(text)};
  std::optional<double> unused;
  std::optional<double> cached;
  for (const Figure& figure : figures_in(text)) {
    const auto take = [&](std::optional<double>& field,
                          std::initializer_list<std::string_view> leads,
                          std::string_view label = "\n") {
      const auto leads_it = [&](std::string_view words) { return figure.before.ends_with(words); };
      if (!field && (std::ranges::any_of(leads, leads_it) || figure.after.starts_with(label)))
        field = figure.size.bytes;
    };
    if (!message.request &&
        (figure.before.ends_with("triedtoallocate") || figure.before.ends_with("requested:"))) {
      message.request = figure.size;
    }
    take(message.capacity, {"capacityof", "capactyof", "devicelimit:"}, "totalcapacity");
    take(message.free, {"ofwhich", "(accordingtocuda):"}, "free;");
    take(message.allocated, {"allocatedmemory", "currentlyallocated:"}, "alreadyallocated");
    take(message.reserved, {}, "reservedintotal");
    take(message.own_process, {"thisprocesshas"});
    take(unused, {}, "isreservedbypytorch");
    take(cached, {}, "cached");
    if (figure.after.starts_with("memoryinuse") && !figure.before.ends_with("thisprocesshas"))
      message.processes.push_back(figure.size.bytes);
  }
  // In the oldest message format, "cached" counts only the reserved memory that is not in use.
  if (message.allocated && (unused || cached))
    message.reserved = *message.allocated + (unused ? *unused : *cached);
  if (message.capacity < mib) message.capacity.reset();
  return message;
}

}  // namespace longtune::logs
