#include "train/quantized_place.h"

#include <algorithm>

#include "core/error.h"

namespace longtune {
namespace {

// Writes those of the words of some of a rank's rows that `buffer` stands for. `part` describes all
// its rows, and `buffer` begins at their word number `first`.
void pack_rows(Tensor buffer, int64_t first, QuantizedMatrix part, Span rows, const Weight& weight,
               const QuantizedTensor& source) {
  const QuantizedRows found = source.read(rows.shifted(weight.own_rows.begin));
  std::vector<int32_t> words(part.words.columns());
  part.words = Tensor::on_host(words.data(), DType::int32, 1, std::ssize(words));
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const int64_t in_whole = weight.own_rows.begin + row;
    part.write_row(0, found.codes_in(in_whole, weight.own_columns),
                   found.scales_in(in_whole, weight.own_columns));
    const Span own = Span{0, std::ssize(words)}.shifted(row * std::ssize(words) - first);
    const Span wanted = own.overlap({0, buffer.size()});
    std::copy_n(&words[wanted.begin - own.begin], wanted.size(),
                buffer.data<int32_t>() + wanted.begin);
  }
}

}  // namespace

void read_quantized_place(Device& device, const Place& place, const StoredModel& files,
                          cpu::ThreadPool& threads) {
  constexpr int64_t values_a_task = 1 << 16;
  const Tensor home = place.homes.front().flat();
  if (home.empty() || !device.holds_data()) return;
  const Weight& weight = *place.weight;
  const StoredTensor stored = files.quantized_at(place.name, place.shape);
  ensure(stored.quantized && stored.quantized->format() == place.stage->quantization_of(weight),
         "a weight is quantized as it was planned");
  const QuantizedMatrix part = quantized_part({}, weight, stored.quantized->format());
  const int64_t row_words = part.words.columns();
  const int64_t rows_a_task = divide_up(values_a_task, weight.shape.back());
  const Tensor room = device.file_buffer(DType::int32);
  for (const Span piece : Parts{{0, home.size()}, room.size()}) {
    const Tensor buffer = room.slice_columns({0, piece.size()});
    const Span words = piece.shifted(place.first);
    const Span rows{words.begin / row_words, divide_up(words.end, row_words)};
    threads.run(divide_up(rows.size(), rows_a_task), [&](int64_t task, int /*thread*/) {
      pack_rows(buffer, words.begin, part, rows.part(task, rows_a_task), weight, *stored.quantized);
    });
    device.upload(home.slice_columns(piece), buffer);
  }
}

}  // namespace longtune
