# The parsers alone, under libFuzzer and both sanitizers.
longtune_sources(src/core/*.cpp src/format/*.cpp src/format/families/*.cpp src/format/families/mixtures/*.cpp
  src/format/families/hybrids/*.cpp
  src/format/lora/*.cpp src/format/quantized/*.cpp src/format/views/*.cpp
  src/batch/dataset*.cpp src/batch/order.cpp
  src/train/checkpoint.cpp src/train/reference.cpp src/plan/layout_choice.cpp
  src/explain/*.cpp tests/fuzz/*.cpp)
add_executable(fuzzer ${sources})
longtune_unify(fuzzer)
target_include_directories(fuzzer PRIVATE src include)
target_compile_options(fuzzer PRIVATE -fsanitize=fuzzer -fsanitize=float-cast-overflow)
target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
target_link_libraries(fuzzer PRIVATE fmt::fmt nlohmann_json::nlohmann_json)
