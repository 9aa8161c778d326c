#include "run/option_table.h"

#include <algorithm>
#include <numeric>

#include "core/error.h"
#include "core/text.h"
#include "plan/hardware.h"
#include "train/optimizer.h"
#include "train/schedule.h"

namespace longtune {
namespace {

constexpr double below_one = 0.999999;
constexpr double most_tokens = std::numeric_limits<int32_t>::max();
constexpr double most_steps = 1e12;
constexpr double most_samples = 1 << 20;

template <typename Names = std::vector<std::string_view>>
Option choice(std::string_view name, std::string_view fallback, std::string_view help,
              const Names& choices) {
  Option option{name, Type::choice, fallback, help};
  option.choices.assign(choices.begin(), choices.end());
  return option;
}

Option only_for(std::vector<Command> commands, Option option) {
  option.commands = std::move(commands);
  return option;
}

Option also_for(Command command, Option option) {
  option.commands.push_back(command);
  return option;
}

Option also_merge(Option option) { return also_for(Command::merge, std::move(option)); }
Option also_doctor(Option option) { return also_for(Command::doctor, std::move(option)); }

// clang-format off
OptionGroup model_options() {
  return {"Model", {
    also_merge({"model_name_or_path", Type::text, "", "A model folder or a hub name. An adapter's own base model if left out."}),
    also_merge({"model_revision", Type::text, "", "The branch, tag or commit on the hub."}),
    also_merge({"adapter", Type::text, "", "A PEFT adapter to train further, or to merge."}),
    also_merge(choice("dtype", "auto", "The type of activations and of a saved model. auto is bfloat16 on a GPU and float32 on a CPU.", {"auto", "float32", "bfloat16"})),
    also_merge({"bf16", Type::flag, "false", "Makes --dtype auto mean bfloat16."}),
    also_merge({"rope_scaling", Type::object, "", "Replaces the model's rotary scaling, and is saved with the result."}),
    also_merge({"trust_remote_code", Type::flag, "false", "Lets a tokenizer run its own code."}),
  }};
}

OptionGroup lora_options() {
  return {"LoRA", {
    {"use_peft", Type::flag, "false", "Trains a LoRA adapter, and leaves the model as it is."},
    {"lora_r", Type::integer, "16", "The adapter's rank.", 1, 1 << 16},
    {"lora_alpha", Type::number, "32", "The adapter's output is scaled by alpha / r.", 1e-9},
    {"lora_dropout", Type::number, "0.05", "Dropout on the adapter's input.", 0, below_one},
    {"lora_target_modules", Type::list, "q_proj,v_proj", "The projections to adapt, or all-linear."},
  }};
}

OptionGroup data_options() {
  return {"Data", {
    {"dataset_name", Type::text, "", "A file, a folder or a hub name."},
    {"dataset_config", Type::text, "", "The data set's configuration or subfolder."},
    {"dataset_train_split", Type::text, "train", "The split to train on."},
    {"dataset_test_split", Type::text, "", "The split to evaluate on: test or else validation if left out."},
    {"eval_dataset_name", Type::text, "", "Other data to evaluate on."},
    {"dataset_text_field", Type::text, "text", "The key of plain text rows."},
    {"max_length", Type::integer, "", "Cuts longer samples. Nothing is cut if left out.", 2, most_tokens},
    choice("truncation_mode", "keep_start", "Which end of a cut sample stays.", {"keep_start", "keep_end"}),
    {"packing", Type::flag, "false", "Makes the batch size count rows of --max_length tokens."},
    choice("packing_strategy", "bfd", "bfd keeps samples apart; wrapped joins them and cuts blocks.", {"bfd", "wrapped"}),
    {"completion_only_loss", Type::flag, "true", "Leaves the prompt of a prompt and completion untrained."},
    {"assistant_only_loss", Type::flag, "false", "Trains on the assistant's turns alone."},
    {"chat_template_path", Type::text, "", "A Jinja file, or a model whose chat template to use."},
    {"eos_token", Type::text, "", "The token that ends a sample, in place of the tokenizer's."},
    {"shuffle", Type::flag, "true", "With false, every epoch has the data's own order."},
  }};
}

OptionGroup training_options() {
  return {"Training", {
    {"per_device_train_batch_size", Type::integer, "8", "Times the next option and the devices, the samples in a step.", 1, most_samples},
    {"gradient_accumulation_steps", Type::integer, "1", "A factor of the step's size. It has no effect on memory.", 1, most_samples},
    {"batch_size", Type::integer, "", "The samples in a step, in place of that product.", 1, most_samples},
    {"num_train_epochs", Type::number, "3", "Passes over the data.", 1e-9, 1e6},
    {"max_steps", Type::integer, "-1", "If above 0, the number of steps, in place of epochs.", -1, most_steps},
    {"seed", Type::integer, "42", "For the order, dropout and a new adapter.", 0, 0x1p53},
    {"learning_rate", Type::number, "2e-5", "The peak rate."},
    choice("lr_scheduler_type", "linear", "How the rate falls after its warm-up.", decay_names),
    {"warmup_steps", Type::number, "0", "Steps of warm-up, or below 1 their share of all steps.", 0, most_steps},
    {"warmup_ratio", Type::number, "0", "That share, if --warmup_steps is 0.", 0, 1},
    choice("optim", "adamw_torch", "The optimizer. adamw_torch_fused is adamw_torch.", {rule_names[0], "adamw_torch_fused", rule_names[1], rule_names[2]}),
    {"weight_decay", Type::number, "0", "On matrices; never on biases and norms."},
    {"max_grad_norm", Type::number, "1", "Clips the gradient to this norm. 0 turns clipping off."},
    {"adam_beta1", Type::number, "0.9", "AdamW's first decay rate.", 0, below_one},
    {"adam_beta2", Type::number, "0.999", "AdamW's second decay rate.", 0, below_one},
    {"adam_epsilon", Type::number, "1e-8", "Added to AdamW's denominator.", 1e-30},
  }};
}

OptionGroup output_options() {
  return {"Output", {
    also_merge({"output_dir", Type::text, "trainer_output", "Where the result goes. It must be empty or new."}),
    also_merge({"overwrite_output_dir", Type::flag, "false", "Replaces an earlier run's files there."}),
    {"logging_steps", Type::number, "10", "Steps between log lines, or below 1 a share of all steps.", 1e-9, most_steps},
    choice("eval_strategy", "", "When to evaluate. If left out: steps with --eval_steps, epoch with --eval_dataset_name, and else no.", {"no", "steps", "epoch"}),
    {"eval_steps", Type::number, "", "Steps between evaluations: --logging_steps if left out.", 1e-9, most_steps},
    choice("save_strategy", "steps", "When to save checkpoints. Unless it is no, the last step is saved too.", {"no", "steps", "epoch"}),
    {"save_steps", Type::number, "500", "Steps between checkpoints.", 1e-9, most_steps},
    {"save_minutes", Type::number, "30", "Also saves this often, unless --save_strategy is no. 0 turns it off."},
    {"save_total_limit", Type::integer, "", "Keeps only so many of the newest checkpoints.", 1, most_steps},
    {"resume_from_checkpoint", Type::text, "", "A checkpoint's folder; true for the newest; auto to start afresh if there is none."},
    choice("report_to", "none", "Metrics always go to metrics.jsonl.", {"none"}),
    only_for({Command::plan_sft, Command::doctor}, {"json", Type::flag, "false", "Prints the result as one JSON object."}),
  }};
}

OptionGroup machine_options() {
  return {"Machine", {
    also_doctor(choice("device", "auto", "The kind of device. auto takes a GPU if there is one.", {"auto", "cpu", "cuda"})),
    {"devices", Type::integer, "", "How many ranks to start: one for each GPU, or one on the CPU, if left out.", 1, most_devices},
    {"context_parallel", Type::integer, "", "Fixes how many devices share the tokens of a row.", 1, most_devices},
    {"tensor_parallel", Type::integer, "", "Fixes how many devices share the heads, the MLP and the vocabulary.", 1, most_devices},
    also_doctor(choice("backend", "auto", "torch runs PyTorch's operators in place of longtune's own kernels.", {"auto", "torch"})),
    also_merge({"threads", Type::integer, "", "A rank's CPU threads: an equal share of those that it may use if left out.", 1, 1024}),
    {"device_memory", Type::size, "", "What one device may use, such as 24GiB: what is free if left out."},
    {"host_memory", Type::size, "", "The same for a host, with all its ranks and their interpreters."},
    choice("offload", "auto", "The farthest home that the planner may use. auto is the host, and the disk too with --offload_dir.", {"auto", "none", "host", "disk"}),
    {"offload_dir", Type::text, "", "A folder on the disk to offload to: that of --output_dir if left out."},
    {"layout", Type::object, "", "Fixes any fields of the layout, as a plan prints them."},
    only_for({Command::plan_sft}, {"hardware", Type::text, "", "Plans for another machine, such as 7xA40 or 2x8xH100."}),
    only_for({Command::plan_sft}, {"chart", Type::text, "", "An SVG file, for the longest sample against the number of devices."}),
    only_for({Command::doctor}, {"self_test", Type::flag, "false", "Holds the device's kernels against the reference."}),
  }};
}
// clang-format on

// The fewest letters to add, drop or change.
size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t at = 1; at <= b.size(); ++at) {
      const size_t changed = diagonal + (letter == b[at - 1] ? 0 : 1);
      diagonal = std::exchange(row[at], std::min({changed, row[at] + 1, row[at - 1] + 1}));
    }
  }
  return row.back();
}

}  // namespace

bool Option::is_for(Command command) const {
  return std::count(commands.begin(), commands.end(), command) > 0;
}

std::span<const OptionGroup> option_table() {
  static const std::array table{model_options(),    lora_options(),   data_options(),
                                training_options(), output_options(), machine_options()};
  return table;
}

const Option& find_option(Command command, std::string_view name) {
  std::string spelled{name};
  std::replace(spelled.begin(), spelled.end(), '-', '_');
  std::string suggestion;
  size_t nearest = spelled.size() / 3 + 1;
  for (const OptionGroup& group : option_table()) {
    for (const Option& option : group.options) {
      if (!option.is_for(command)) continue;
      const size_t distance = edit_distance(spelled, option.name);
      if (distance == 0) return option;
      if (distance < nearest) suggestion = fmt::format(" Did you mean --{}?", option.name);
      nearest = std::min(nearest, distance);
    }
  }
  refuse("longtune {} has no option --{}.{} See --help.", name_in(command_names, command), name,
         suggestion);
}

Command find_command(std::string_view name) {
  const auto command = named<Command>(command_names, name);
  if (!command) {
    refuse("There is no command \"{}\". The commands are: {}.", name,
           fmt::join(command_names, ", "));
  }
  return *command;
}

}  // namespace longtune
