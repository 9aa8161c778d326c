#include "options/option_table.h"

#include <algorithm>

#include "core/error.h"
#include "core/layout.h"
#include "core/text.h"
#include "format/model_config.h"
#include "objective/preference.h"
#include "plan/hardware.h"
#include "train/optimizer.h"
#include "train/schedule.h"

namespace longtune {
namespace {

constexpr double below_one = 0.999999;
constexpr double most_steps = 1e12;

template <typename Names = std::vector<std::string_view>>
Option choice(std::string_view name, std::string_view fallback, std::string_view help,
              const Names& choices) {
  Option option{name, Type::choice, fallback, help};
  option.choices.assign(choices.begin(), choices.end());
  return option;
}

constexpr Commands for_sft = set_of(Command::sft);
constexpr Commands for_dpo = set_of(Command::dpo);
constexpr Commands for_spin = set_of(Command::spin);
constexpr Commands for_embed = set_of(Command::embed);
constexpr Commands for_encode = set_of(Command::encode);
constexpr Commands for_chat = set_of(Command::chat);
constexpr Commands for_generate = set_of(Command::generate);
constexpr Commands for_merge = set_of(Command::merge);
constexpr Commands for_doctor = set_of(Command::doctor);
constexpr Commands but_spin = training & ~for_spin;
constexpr Commands reading = training | for_generate | for_encode;

// clang-format off
OptionGroup model_options() {
  return {"Model", planned | for_merge, {
    {"model_name_or_path", Type::text, "", "A folder or a hub name, of a model or of an adapter. If left out, the base model of --adapter."},
    {"model_revision", Type::text, "", "The branch, tag or commit on the hub."},
    {"subfolder", Type::text, "", "The model's folder inside its hub repository, or inside a local copy of that."},
    {"adapter", Type::text, "", "A PEFT adapter to train further, to use or to merge."},
    choice("dtype", "auto", "The type of activations and of a saved model. auto is bfloat16 on a GPU and float32 on a CPU.", {"auto", "float32", "bfloat16"}),
    {"bf16", Type::flag, "false", "Makes --dtype auto mean bfloat16."},
    {"rope_scaling", Type::object, "", "Replaces the model's rotary scaling, and is saved with the result."},
    {"trust_remote_code", Type::flag, "false", "Lets a tokenizer run its own code."},
    Option{"chat_template_path", Type::text, "", "A Jinja file, or a model whose chat template to use."}.of(planned & ~embedding),
    Option{"eos_token", Type::text, "", "The token that ends a sample, in place of the tokenizer's."}.of(planned & ~embedding),
  }};
}

OptionGroup lora_options() {
  return {"LoRA", training, {
    {"use_peft", Type::flag, "false", "Trains a LoRA adapter, and leaves the model as it is."},
    {"lora_r", Type::integer, "16", "The adapter's rank.", 1, 1 << 16},
    {"lora_alpha", Type::number, "32", "The adapter's output is scaled by alpha / r.", 1e-9},
    {"lora_dropout", Type::number, "0.05", "Dropout on the adapter's input. It is off in dpo and spin.", 0, below_one},
    {"use_rslora", Type::flag, "false", "Scales by alpha / sqrt(r) instead."},
    {"lora_target_modules", Type::list, "q_proj,v_proj", "The projections to adapt, or all-linear."},
  }};
}

OptionGroup data_options() {
  return {"Data", training, {
    Option{"dataset_name", Type::text, "", "A file, a folder or a hub name."}.of(reading),
    Option{"dataset_config", Type::text, "", "The data set's configuration or subfolder."}.of(reading),
    Option{"dataset_train_split", Type::text, "train", "The split to train on, to answer or to encode."}.of(reading),
    {"dataset_test_split", Type::text, "", "The split to evaluate on: test or else validation if left out."},
    {"dataset_mixer", Type::object, "", "Several data sets, each with the share of its training rows to take, from the top."},
    {"dataset_splits", Type::list, "", "The splits to read: those with train in their names to train on, and those with test to evaluate on."},
    {"eval_dataset_name", Type::text, "", "Other data to evaluate on."},
    Option{"dataset_text_field", Type::text, "text", "The key of plain text rows."}.of(for_sft | for_generate | embedding),
    Option{"dataset_columns", Type::list, "", "Reads longtune's keys from other columns, as in prompt=question,completion=answer."}.of(reading),
    choice("sample_by", "", "What makes one row of a plain text file. If left out: a line of .txt, and the whole of .md.", {"line", "paragraph", "document"}).of(for_sft | for_generate | embedding),
    Option{"max_length", Type::integer, "", "Cuts longer samples. Nothing is cut if left out.", 2, most_tokens}.of(but_spin | for_encode),
    choice("truncation_mode", "keep_start", "Which end of a cut sample stays.", {"keep_start", "keep_end"}).of(but_spin | for_encode),
    Option{"packing", Type::flag, "false", "Makes the batch size count rows of --max_length tokens."}.of(for_sft),
    choice("packing_strategy", "bfd", "bfd keeps samples apart; wrapped joins them and cuts blocks.", {"bfd", "wrapped"}).of(for_sft),
    Option{"completion_only_loss", Type::flag, "true", "Leaves the prompt of a prompt and completion untrained."}.of(for_sft),
    Option{"assistant_only_loss", Type::flag, "false", "Trains on the assistant's turns alone."}.of(for_sft),
    Option{"append_eos", Type::flag, "true", "Ends each plain text with EOS."}.of(for_sft),
    Option{"data_split", Type::numbers, "", "Trains on a seeded part of the rows: the first number's share of all."}.of(for_sft),
    Option{"custom_dataset.file", Type::text, "", "FILE or FILE:FUNCTION: your own Python, which returns the rows, as for llama-recipes."}.of(for_sft),
    Option{"custom_dataset.data_path", Type::text, "", "Reaches that function as its config's data_path."}.of(for_sft),
    {"preview", Type::flag, "false", "Prints the first samples as the model would get them, and trains nothing."},
    {"shuffle", Type::flag, "true", "With false, every epoch has the data's own order."},
  }};
}

OptionGroup training_options() {
  const std::vector rules{optimizer_names[0], {"adamw_torch_fused"}, optimizer_names[1], optimizer_names[2]};
  return {"Training", training, {
    {"per_device_train_batch_size", Type::integer, "8", "Times the next option and the devices, the rows in a step.", 1, most_samples},
    {"gradient_accumulation_steps", Type::integer, "1", "A factor of the step's size. It has no effect on memory.", 1, most_samples},
    {"batch_size", Type::integer, "", "The rows in a step, in place of that product.", 1, most_samples},
    {"num_train_epochs", Type::number, "3", "Passes over the data.", 1e-9, 1e6},
    {"max_steps", Type::integer, "-1", "If above 0, the number of steps, in place of epochs.", -1, most_steps},
    {"stop_after_n_steps", Type::integer, "", "Ends the run there, and leaves the schedule as it is.", 1, most_steps},
    Option{"seed", Type::integer, "42", "For the order, dropout, a new adapter and sampling.", 0, 0x1p53}.of(planned),
    Option{"learning_rate", Type::number, "2e-5", "The peak rate."}.of(but_spin & ~for_dpo),
    Option{"learning_rate", Type::number, "1e-6", "The peak rate."}.of(for_dpo),
    choice("lr_scheduler_type", "linear", "How the rate falls after its warm-up.", decay_names),
    {"lr_gamma", Type::number, "0.85", "For by_epoch, what each epoch multiplies the rate by."},
    {"warmup_steps", Type::number, "0", "Steps of warm-up, or below 1 their share of all steps.", 0, most_steps},
    Option{"warmup_ratio", Type::number, "0", "That share, if --warmup_steps is 0.", 0, 1}.of(but_spin),
    choice("optim", "adamw_torch", "The optimizer. adamw_torch_fused is adamw_torch.", rules).of(but_spin),
    choice("optim", "rmsprop", "The optimizer.", rules).of(for_spin),
    {"weight_decay", Type::number, "0", "On matrices; never on biases and norms."},
    {"max_grad_norm", Type::number, "1", "Clips the gradient to this norm. 0 turns clipping off."},
    {"adam_beta1", Type::number, "0.9", "AdamW's first decay rate.", 0, below_one},
    {"adam_beta2", Type::number, "0.999", "AdamW's second decay rate.", 0, below_one},
    {"adam_epsilon", Type::number, "1e-8", "Added to AdamW's denominator.", 1e-30},
  }};
}

OptionGroup preference_options() {
  return {"Preferences", for_dpo, {
    choice("loss_type", "sigmoid", "The loss of a pair.", preference_loss_names).of(preferring),
    {"beta", Type::number, "0.1", "How firmly the model is held to its start.", 1e-30},
    {"max_prompt_length", Type::integer, "", "A pair over --max_length keeps so many of its prompt's last tokens, and then the start of its answers.", 1, most_tokens},
  }};
}

OptionGroup self_play_options() {
  return {"Self-play", for_spin, {
    {"iterations", Type::integer, "", "Generates and trains so many times. Without it, the rows must be ready pairs.", 1, 1000},
    {"learning_rate", Type::numbers, "5e-7", "The peak rate: one, or one for each iteration."},
    {"beta", Type::numbers, "0.1", "One, or one for each iteration.", 1e-30},
    {"warmup_ratio", Type::number, "0.1", "The warm-up's share of an iteration's steps, if --warmup_steps is 0.", 0, 1},
    {"max_length", Type::integer, "1024", "The most tokens of a prompt with one answer.", 2, most_tokens},
    {"max_prompt_length", Type::integer, "", "A longer pair keeps so many of its prompt's last tokens: 512 if left out, or half of a --max_length below 1,024.", 1, most_tokens},
    {"generation_batch_size", Type::integer, "64", "The most prompts that a copy of the model answers at once.", 1, 4096},
    {"max_new_tokens", Type::integer, "256", "The most tokens of a generated answer.", 1, most_tokens},
    {"temperature", Type::number, "1", "For sampling. 0 is greedy."},
    {"top_p", Type::number, "1", "Samples from the likeliest tokens that make up this share.", 1e-30, 1},
    {"top_k", Type::integer, "0", "Samples from so many of the likeliest tokens. 0 is all.", 0, most_tokens},
  }};
}

OptionGroup encoder_options() {
  return {"Encoders", for_embed, {
    choice("objective", "", "If left out: mntp with any of its three options, and else supervised.", {"supervised", "mntp"}),
    Option{"bidirectional", Type::flag, "", "Lets tokens see later ones. If left out: as the model or adapter records it, or true."}.of(embedding),
    choice("pooling_mode", "", "How a text's tokens make its vector. If left out: as recorded, or mean.", pooling_names).of(embedding),
    Option{"text_template", Type::text, "", "What stands around each text, with {} for the text. If left out: as recorded, or a user's turn where llm2vec has one."}.of(embedding),
    Option{"peft_model_name_or_path", Type::text, "", "An adapter that is merged into the model first."}.of(embedding | for_merge),
    {"loss_scale", Type::number, "50", "Multiplies the cosines.", 1e-30},
    {"dataset_file_path", Type::text, "", "With --dataset_name E5, the folder of its JSON Lines files."},
    {"instructions", Type::text, "", "For E5, a JSON or YAML file with each file's instruction: the llm2vec package's if left out."},
    {"mlm_probability", Type::number, "0.2", "The share of tokens that mntp predicts.", 1e-9, 1},
    choice("mask_token_type", "blank", "What hides a token in mntp: _ or EOS.", {"blank", "eos"}),
    choice("data_collator_type", "default", "With all_mask, mntp hides every token that it predicts.", {"default", "all_mask"}),
    Option{"output_file", Type::text, "", "The NumPy file for the vectors."}.of(for_encode),
    Option{"batch_size", Type::integer, "", "The texts that are encoded and written at once: 256 for each device if left out.", 1, most_samples}.of(for_encode),
  }};
}

OptionGroup answer_options() {
  return {"Answers", answering, {
    Option{"output_file", Type::text, "", "The JSON Lines file for the rows with their completions. An unfinished one is continued."}.of(for_generate),
    Option{"overwrite_output_file", Type::flag, "false", "Starts it afresh."}.of(for_generate),
    Option{"batch_size", Type::integer, "64", "The most prompts that a copy of the model answers at once.", 1, 4096}.of(for_generate),
    Option{"system_prompt", Type::text, "", "The system message."}.of(for_chat),
    {"max_length", Type::integer, "", "The cache's room for a prompt with its answer. If left out: what the prompts need, or in a chat the model's positions up to 8,192.", 2, most_tokens},
    {"max_new_tokens", Type::integer, "", "The most tokens of an answer. If left out: the generation config's, or 256, or in a chat all that there is room for.", 1, most_tokens},
    {"temperature", Type::number, "", "0 is greedy. This and the next four follow the model's generation config if left out."},
    {"top_p", Type::number, "", "Samples from the likeliest tokens that make up this share.", 1e-30, 1},
    {"top_k", Type::integer, "", "Samples from so many of the likeliest tokens. 0 is all.", 0, most_tokens},
    {"min_p", Type::number, "", "Leaves out tokens with less than this share of the likeliest's chance.", 0, 1},
    {"repetition_penalty", Type::number, "", "Above 1, makes tokens that have occurred less likely.", 1e-9, 1e9},
  }};
}

OptionGroup output_options() {
  return {"Output", training, {
    Option{"output_dir", Type::text, "trainer_output", "Where the result goes. It must be empty or new."}.of(training | for_merge | for_doctor),
    Option{"overwrite_output_dir", Type::flag, "false", "Replaces an earlier run's files there."}.of(training | for_merge),
    {"logging_steps", Type::number, "10", "Steps between log lines, or below 1 a share of all steps.", 1e-9, most_steps},
    choice("eval_strategy", "", "When to evaluate. If left out: steps with --eval_steps, epoch with --eval_dataset_name, and else no.", {"no", "steps", "epoch"}),
    {"eval_steps", Type::number, "", "Steps between evaluations: --logging_steps if left out.", 1e-9, most_steps},
    {"do_eval", Type::flag, "false", "Evaluates after the last step, even where the strategy is no."},
    choice("save_strategy", "steps", "When to save checkpoints. Unless it is no, the last step is saved too.", {"no", "steps", "epoch"}),
    {"save_steps", Type::number, "500", "Steps between checkpoints.", 1e-9, most_steps},
    {"save_minutes", Type::number, "30", "Also saves this often, unless --save_strategy is no, and keeps only the newest of those. 0 turns it off."},
    {"save_total_limit", Type::integer, "", "Keeps only so many of the newest checkpoints.", 1, most_steps},
    {"resume_from_checkpoint", Type::text, "", "A checkpoint's folder; true for the newest; auto to start afresh if there is none."},
    {"report_to", Type::list, "none", "Where the metrics go beside metrics.jsonl. all is those that are installed.", 0, 0, {"none", "all", "tensorboard", "wandb"}},
    {"logging_dir", Type::text, "", "For TensorBoard's files: runs in --output_dir if left out."},
    {"run_name", Type::text, "", "For wandb."},
    Option{"json", Type::flag, "false", "Prints the result as one JSON object."}.of(any_plan | for_doctor),
  }};
}

OptionGroup machine_options() {
  return {"Machine", planned, {
    choice("device", "auto", "The kind of device. auto takes a GPU if there is one.", {"auto", "cpu", "cuda"}).of(planned | for_doctor),
    Option{"devices", Type::integer, "", "How many ranks to start: one for each usable GPU, or one on the CPU, if left out.", 1, most_devices}.of(planned | for_doctor),
    Option{"context_parallel", Type::integer, "", "Fixes how many devices share the tokens of a row.", 1, most_devices}.of(planned & ~answering),
    {"tensor_parallel", Type::integer, "", "Fixes how many devices share the heads, the MLP and the vocabulary.", 1, most_devices},
    Option{"pipeline_parallel", Type::integer, "", "Fixes how many devices share the layers.", 1, most_devices}.of(answering),
    choice("backend", "auto", "torch runs PyTorch's operators in place of longtune's own kernels.", {"auto", "torch"}).of(planned | for_doctor),
    Option{"threads", Type::integer, "", "A rank's CPU threads: an equal share of those that it may use if left out.", 1, 1024}.of(planned),
    {"device_memory", Type::size, "", "What one device may use, such as 24GiB: what is free if left out."},
    {"host_memory", Type::size, "", "The RAM that all ranks of a host may use for Python, for reading the data and for what is offloaded. On a CPU, --device_memory comes on top of it."},
    choice("offload", "auto", "The farthest home that the planner may use. auto is the host, and the disk too with --offload_dir.", {"auto", "none", "host", "disk"}),
    Option{"offload_dir", Type::text, "", "A folder on the disk to offload to: that of --output_dir, or the working directory, if left out."}.of(planned | for_doctor),
    {"layout", Type::object, "", "Fixes any fields of the layout, as a plan prints them."},
    Option{"hardware", Type::text, "", "Plans for another machine, such as 7xA40 or 2x8xH100."}.of(any_plan),
    Option{"chart", Type::text, "", "An SVG file, for the longest sample against the number of devices."}.of(any_plan),
    Option{"self_test", Type::flag, "false", "Holds the device's kernels against the reference, and with --devices tries the links between them."}.of(for_doctor),
    Option{"time_limit", Type::number, "60", "The seconds after which the links count as hanging.", 1e-9}.of(for_doctor),
  }};
}

OptionGroup explain_options() {
  return {"Explaining a log", set_of(Command::explain), {
    {"log", Type::text, "", "The failed run's output, or - for standard input. It may stand alone, without --log."},
    {"model_name_or_path", Type::text, "", "The run's model: a folder, a hub name or a config.json. This and the next four are read from the log if left out."},
    {"per_device_train_batch_size", Type::integer, "", "Its batch on one device.", 1, most_samples},
    {"max_length", Type::integer, "", "Its limit on a sample's tokens.", 2, most_tokens},
    {"devices", Type::integer, "", "Its number of GPUs.", 1, most_devices},
    {"use_peft", Type::flag, "", "Whether it trained a LoRA adapter."},
    {"hardware", Type::text, "", "The cards to plan for, such as A40 or 7xA40: those with the log's capacity if left out."},
    {"json", Type::flag, "false", "Prints the result as one JSON object."},
  }};
}
// clang-format on

}  // namespace

Option Option::of(Commands some) const {
  Option option = *this;
  option.commands = some;
  return option;
}

OptionGroup::OptionGroup(std::string_view heading, Commands usual, std::vector<Option> rows)
    : title(heading), commands(usual), options(std::move(rows)) {
  for (Option& option : options) {
    if (option.commands == 0) option.commands = usual;
  }
}

std::span<const OptionGroup> option_table() {
  static const std::array table{model_options(),    lora_options(),       data_options(),
                                training_options(), preference_options(), self_play_options(),
                                encoder_options(),  answer_options(),     output_options(),
                                machine_options(),  explain_options()};
  return table;
}

std::vector<const Option*> options_of(Call call) {
  std::vector<const Option*> options;
  for (const OptionGroup& group : option_table()) {
    for (const Option& option : group.options) {
      if (call.is_among(option.commands)) options.push_back(&option);
    }
  }
  return options;
}

const Option* own_option(Call call, std::string_view name) {
  const std::vector<const Option*> options = options_of(call);
  const auto found = std::ranges::find(options, name, &Option::name);
  return found == options.end() ? nullptr : *found;
}

}  // namespace longtune
