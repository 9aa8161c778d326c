#pragma once

#include <array>
#include <optional>

#include "core/layout.h"
#include "format/json.h"

namespace longtune {

inline constexpr std::array<std::pair<const char*, Home Homes::*>, 5> home_fields{{
    {"weights", &Homes::weights},
    {"gradients", &Homes::gradients},
    {"optimizer", &Homes::optimizer},
    {"activations", &Homes::activations},
    {"attention", &Homes::attention},
}};

// The fields of a layout that the user has fixed. The planner chooses the rest.
struct LayoutChoice {
  std::optional<int64_t> tile_tokens;
  std::optional<int64_t> row_tokens;
  std::optional<Keep> keep;
  std::array<std::optional<Home>, home_fields.size()> homes;
  Home farthest = Home::host;  // for the homes left open
};

// Reads any part of what `layout_json` writes.
LayoutChoice read_layout_choice(const Fields& layout);
Json layout_json(const Layout& layout);

}  // namespace longtune
