#pragma once

#include <array>
#include <optional>

#include "core/layout.h"
#include "format/json.h"
#include "train/job.h"

namespace longtune {

inline constexpr std::array<std::pair<const char*, Home Homes::*>, 5> home_fields{{
    {"weights", &Homes::weights},
    {"gradients", &Homes::gradients},
    {"optimizer", &Homes::optimizer},
    {"activations", &Homes::activations},
    {"attention", &Homes::attention},
}};

inline constexpr std::array<std::pair<const char*, int64_t Mesh::*>, 4> mesh_axes{{
    {"data", &Mesh::data},
    {"context", &Mesh::context},
    {"tensor", &Mesh::tensor},
    {"pipeline", &Mesh::pipeline},
}};

inline constexpr Mesh open_mesh{0, 0, 0, 0};

// The fields of a layout that the user has fixed. The planner chooses the rest.
struct LayoutChoice {
  std::optional<int64_t> tile_tokens;
  std::optional<int64_t> sequence_tokens;
  std::optional<int64_t> query_tiles;
  std::optional<Keep> keep;
  std::array<std::optional<Home>, home_fields.size()> homes;
  // These two are 0 if left open while any home is fixed.
  std::optional<int64_t> resident_layers;
  std::optional<int64_t> replicated_layers;
  std::optional<int64_t> cached_sequences;  // only for a job with rounds
  Mesh mesh = open_mesh;                    // 0 for an axis left open
  Home farthest = Home::host;               // for the homes left open
};

// Reads any part of what `layout_json` writes.
LayoutChoice read_layout_choice(const Fields& layout);
Json layout_json(const Layout& layout);

}  // namespace longtune
