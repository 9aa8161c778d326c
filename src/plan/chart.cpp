#include "plan/chart.h"

#include "core/text.h"

namespace longtune {
namespace {

constexpr int64_t picture_width = 720;
constexpr Span across{90, 630};  // the bars' room
constexpr int64_t heading_height = 70;
constexpr int64_t line_height = 28;

std::string as_markup(std::string_view text) {
  std::string escaped;
  for (const unsigned char letter : text) {
    if (letter == '<' || letter == '>' || letter == '&') {
      escaped += fmt::format("&#{};", int{letter});
    } else {
      escaped += letter < ' ' ? ' ' : static_cast<char>(letter);
    }
  }
  return escaped;
}

std::string label(int64_t x, int64_t y, std::string_view attributes, std::string_view text) {
  return fmt::format("<text x=\"{}\" y=\"{}\"{}>{}</text>\n", x, y, attributes, as_markup(text));
}

}  // namespace

std::string scaling_chart(const PlanRequest& request, std::string_view title) {
  const std::vector<DeviceCount> device_counts = request.hardware.device_counts_up_to(
      std::max<int64_t>(request.hardware.device_count.devices, 8));
  std::vector<int64_t> lengths;
  for (const DeviceCount& device_count : device_counts) {
    PlanRequest other = request.with(device_count);
    if (!request.job.task.generates) other.choice.mesh.data = 1;
    lengths.push_back(Search{other}.longest_length());
  }

  std::string picture = fmt::format(
      R"(<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {0} {1}" width="{0}" height="{1}" )"
      R"(font-family="sans-serif" font-size="13" fill="#222">)"
      "\n<rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n",
      picture_width, heading_height + line_height * std::ssize(device_counts) + line_height / 2);
  picture += label(16, 28, R"( font-size="16" font-weight="bold")", title);
  picture +=
      label(16, 50, "",
            "The longest sample that fits, in tokens. These figures are planned, not measured.");
  const int64_t longest = std::max<int64_t>(std::ranges::max(lengths), 1);
  for (size_t index = 0; index < device_counts.size(); ++index) {
    const int64_t top = heading_height + line_height * static_cast<int64_t>(index);
    const int64_t width = (across.size() - 20) * lengths[index] / longest;
    const bool is_asked = device_counts[index].devices == request.hardware.device_count.devices;
    picture += label(across.begin - 8, top + 15, R"( text-anchor="end")",
                     counted(device_counts[index].devices, "device"));
    picture += fmt::format("<rect x=\"{}\" y=\"{}\" width=\"{}\" height=\"20\" fill=\"{}\"/>\n",
                           across.begin, top, width, is_asked ? "#1b5fa8" : "#8fb6de");
    picture += label(across.begin + width + 6, top + 15, "",
                     lengths[index] > 0 ? grouped(lengths[index]) : "does not fit");
  }
  return picture + "</svg>\n";
}

}  // namespace longtune
