#include "explain/traceback.h"

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "explain/log_excerpt.h"

namespace longtune::logs {
namespace {

struct Clues {
  Site site;
  std::vector<std::string_view> words;  // found in a frame's file, function or line of code
};

// clang-format off
const std::vector<Clues>& clue_table() {
  static const std::vector<Clues> table{
    {Site::startup, {"in barrier", ".barrier(", "init_process_group", "in set_device", "set_device(",
                     "_lazy_init", "_cuda_init", "mem_get_info", "init_distributed", "wait_for_everyone"}},
    {Site::pinning, {"pin_memory(", "in pin_memory"}},
    {Site::weights, {"in _apply", "model.to(", "model.cuda(", "from_pretrained", "load_state_dict",
                     "set_module_tensor_to_device", "_move_model_to_device", "load_checkpoint",
                     "safetensors/torch.py", "torch/serialization.py", "prepare_model_for_kbit_training",
                     "flat_param.py", "fsdp/_init_utils.py", "_fsdp_param.py", "_fsdp_collectives.py",
                     "partition_parameters.py", "_configure_distributed_model", "_configure_zero_optimizer",
                     "_create_fp32_partitions", "reset_parameters", "resize_token_embeddings",
                     "deepspeed/__init__.py", "stage_1_and_2.py\", line, in __init__", "_load_pretrained_model"}},
    {Site::replica, {"_ddp_init_helper", "dist.Reducer(", "_rebuild_buckets", "_sync_module_states",
                     "DistributedDataParallel(", "parallel/distributed.py\", line, in __init__",
                     "parallel/replicate.py"}},
    {Site::optimizer, {"torch/optim/", "optimizer.step(", "exp_avg", "_multi_tensor_adam", "fused_adam",
                       "bitsandbytes/optim/", "initialize_optimizer_states", "_optimizer_step",
                       "_take_model_step", "stage_1_and_2.py\", line, in step", "stage3.py\", line, in step",
                       "optimizer.py\", line, in step", "optimization.py\", line, in step",
                       "clip_grad_norm", "unscale_"}},
    {Site::backward, {"in backward", ".backward(", "run_backward"}},
    {Site::layer, {"decoder_layer(", "self.model(", "self.transformer(", "self_attn(", "self.attn(",
                   "attention_interface(", "layernorm(", "self.norm(", "q_proj(", "k_proj(", "v_proj(",
                   "o_proj(", "embed_tokens(", "rotary", "repeat_kv", "flash_attn", "in layer_norm", "conv2d"}},
    {Site::mask, {"_causal_mask", "causal_mask =", "window_mask", "torch.tril(", "torch.triu(",
                  "_prepare_4d", "_expand_mask", "expanded_attn_mask", "_prepare_decoder_attention_mask",
                  "masking_utils.py", "modeling_attn_mask_utils.py"}},
    {Site::scores, {"attn_weights", "attention_scores", "attn_scores", "attention_probs", "matmul(query",
                    "eager_attention_forward", "sdpa_attention_forward", "scaled_dot_product_attention", "baddbmm", "in softmax"}},
    {Site::mlp, {"self.mlp(", "gate_proj(", "up_proj(", "down_proj(", "act_fn(", "swiglu",
                 "dense_h_to_4h", "feed_forward(", "transformers/activations.py", "in silu"}},
    {Site::logits, {"logits", "lm_head(", "cross_entropy", "log_softmax", "ForCausalLMLoss",
                    "convert_to_fp32", "get_batch_logps", "loss_fct(", "modules/loss.py", "loss_utils.py"}},
    {Site::predictions, {"nested_concat", "torch_pad_and_concatenate", "pad_across_processes",
                         "gather_for_metrics", "_nested_gather", "distributed_concat", "_gpu_gather"}},
  };
  return table;
}
// clang-format on

// Line numbers change with every release.
std::string without_digits(std::string text) {
  std::erase_if(text, is_digit);
  return text;
}

// Removes the user's own folder names from paths, because they could match a clue by accident.
std::string without_own_folders(const std::string& frames) {
  constexpr std::string_view opening = "file\"";
  constexpr size_t longest_path = 300;
  std::string kept;
  size_t done = 0;
  for (size_t at = frames.find(opening); at != std::string::npos; at = frames.find(opening, at)) {
    at += opening.size();
    std::string_view path = std::string_view{frames}.substr(at, longest_path);
    path = path.substr(0, path.find('"'));
    const auto is_in = [&](std::string_view folder) { return contains(path, folder); };
    if (std::ranges::any_of(
            std::array{"-packages/", "torch/", "transformers/", "deepspeed/", "bitsandbytes/"},
            is_in))
      continue;
    kept.append(frames, done, at - done);
    done = at += path.rfind('/') + 1;
  }
  return kept.append(frames, done);
}

}  // namespace

Traceback read_traceback(std::string_view text) {
  const std::string frames = without_own_folders(without_digits(std::string{text}));
  Traceback traceback;
  if (!contains(frames, ".py") && !contains(frames, ",line")) return traceback;
  traceback.ends_in_a_forward =
      frames.rfind(",in") != std::string::npos && frames.rfind(",in") == frames.rfind(",inforward");
  size_t innermost = 0;
  for (const Clues& clues : clue_table()) {
    for (const std::string_view word : clues.words) {
      const size_t at = frames.rfind(without_digits(squeezed(word)));
      if (at == std::string::npos || at < innermost) continue;
      innermost = at;
      traceback = {clues.site, word};
    }
  }
  for (const std::string_view word :
       {"evaluation_loop", "prediction_step", "inevaluat", ".evaluate(", "validation_step"}) {
    traceback.evaluates = traceback.evaluates || contains(frames, word);
  }
  // Code that gathers predictions mentions the logits, but the gathering is what failed.
  if (traceback.evaluates && traceback.site == Site::logits && contains(frames, "nested_concat"))
    traceback = {Site::predictions, "nested_concat", true};
  return traceback;
}

}  // namespace longtune::logs
