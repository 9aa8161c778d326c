#pragma once

#include <span>
#include <string>

#include "format/json.h"
#include "options/option_table.h"

namespace longtune {

// Sorts the words after the program's name into {"command", "config_files", "options"}, with the
// options' values still as text. If they ask for help or the version, gives {"text"} to print.
// Unknown options are passed on, to be refused together with those of the config files.
Json parse_command_line(std::span<const std::string> words);

}  // namespace longtune
