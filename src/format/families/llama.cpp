#include "format/families/llama_like.h"

namespace longtune::families {
namespace {

ModelConfig read_llama(const Fields& config) {
  ModelConfig model = read_llama_like(config);
  ignore_window(model, config);
  read_attention_bias(model, config);
  read_mlp_bias(model, config);
  return model;
}

}  // namespace

extern const Family llama{
    .model_type = "llama", .class_prefix = "Llama", .read_config = read_llama};

}  // namespace longtune::families
