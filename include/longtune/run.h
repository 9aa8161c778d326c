#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <string>
#include <string_view>

#include "longtune/error.h"
#include "longtune/rank.h"

namespace longtune {

// What the engine leaves to the program around it: downloads, tokenizers and the terminal. The
// defaults suit a program that has its models in folders and wants no output. Anything that a
// method throws ends the run and reaches the caller of `run`.
class Front {
 public:
  enum class Files { description, all };  // the first is all but a model's weights
  enum class Split { training, evaluation };

  // Labels are unshifted, with -100 for no loss. `place` names the row in messages.
  using SampleSink = std::function<void(std::span<const int32_t> ids,
                                        std::span<const int32_t> labels, std::string_view place)>;

  struct Progress {
    int64_t step = 0;
    int64_t steps = 0;
    double loss = 0;
    double tokens_per_second = 0;
    double seconds_left = 0;
  };

  virtual ~Front() = default;

  // Comes first, with every option checked and every default filled in.
  virtual void begin(std::string_view /*options_json*/) {}

  // The folder of a model or an adapter, for a name that is no folder itself.
  virtual std::filesystem::path download(const std::string& name, const std::string& /*revision*/,
                                         Files /*files*/) {
    throw Error(Failure::input, "There is no folder " + name + ".");
  }

  // Gives the sink each row of a split, in order. False if there is no such data.
  virtual bool read_samples(Split /*split*/, const std::filesystem::path& /*tokenizer_folder*/,
                            const SampleSink& /*sink*/) {
    return false;
  }

  // Writes the tokenizer if the options changed it. If not, the engine copies its files.
  virtual bool save_changed_tokenizer(const std::filesystem::path& /*tokenizer_folder*/,
                                      const std::filesystem::path& /*to_folder*/) {
    return false;
  }

  virtual void say(std::string_view /*text*/) {}
  virtual void warn(std::string_view text) { say(text); }
  virtual void progress(const Progress& /*after_a_step*/) {}

  // Asked often while training. True saves the last finished step and fails as `stopped`.
  virtual bool stop_requested() { return false; }

  // Loads PyTorch into this process, and gives the path of liblongtune_torch.so.
  virtual std::filesystem::path torch_library() {
    throw Error(Failure::input, "This program has no PyTorch back end.");
  }

  // The rest is for runs on several devices, which have a process each.

  // Runs the command as so many ranks on this host, and returns the first one's result.
  virtual std::string launch(std::string_view /*command*/, std::string_view /*options_json*/,
                             int64_t /*ranks*/) {
    throw Error(Failure::input, "This program runs on one device. Give --devices 1.");
  }

  virtual Rank rank() { return {}; }

  // Registers with c10d a process group that has the ranks' store, and gives its name.
  virtual std::string open_group() { return {}; }
  // Gives that group Gloo for the CPU, and NCCL if the device is "cuda". It waits for all ranks.
  virtual void connect_group() {}

  // The error that is about to be thrown is shown to the user by other means, once for all ranks.
  virtual void error_is_shown() {}
};

// Runs "sft", "plan sft", "merge" or "doctor". The options are a JSON object with the command
// line's names, and the result is a JSON object too. Throws Error.
std::string run(std::string_view command, std::string_view options_json, Front& front);

}  // namespace longtune
