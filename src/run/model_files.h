#pragma once

#include "core/file.h"
#include "longtune/run.h"
#include "run/command.h"

namespace longtune {

// The folder of this name, or else the hub's copy.
Path locate(Front& front, const std::string& name, const std::string& revision, Front::Files files);

// A lone config.json, under any name, is enough for a plan.
Path config_path(const Path& model, Call call);

bool is_for_llama_cpp(const Path& path);
// `model` is the file, or a folder that has no weights of another kind.
void refuse_llama_cpp(const Path& model);

}  // namespace longtune
