enable_testing()

# A GPU for machines that have none. It is one library: the CUDA back end, and its driver.
find_path(LONGTUNE_CUDA_HEADERS cuda.h REQUIRED NO_DEFAULT_PATH
  PATHS "${torch_folder}/../nvidia" PATH_SUFFIXES cu13/include cuda_runtime/include)
longtune_sources(tests/cpp/stand_in/*.cpp)
add_library(longtune_stand_in SHARED ${sources})
longtune_unify(longtune_stand_in)
# Apart, so that a change to a fused kernel does not compile PyTorch's headers again.
set_source_files_properties(tests/cpp/stand_in/lanes.cpp PROPERTIES UNITY_GROUP UnifiedSource_lanes)
target_include_directories(longtune_stand_in PUBLIC tests/cpp)
target_include_directories(longtune_stand_in SYSTEM PUBLIC "${LONGTUNE_CUDA_HEADERS}")
longtune_optimize_lightly(longtune_stand_in)
target_compile_definitions(longtune_stand_in PRIVATE
  LONGTUNE_CUBIN_FOLDER="${PROJECT_BINARY_DIR}/cubins")
target_link_libraries(longtune_stand_in PRIVATE longtune_cuda longtune_libtorch ${CMAKE_DL_LIBS})
target_link_options(longtune_stand_in PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)

include(cmake/recorder.cmake)

add_library(longtune_nvml_stand_in MODULE tests/cpp/nvml/stand_in.cpp)
target_link_libraries(longtune_nvml_stand_in PRIVATE nlohmann_json::nlohmann_json)
target_compile_options(longtune_nvml_stand_in PRIVATE $<$<CONFIG:Release>:-O0>)

# AMX and AVX512-BF16 for processors that have neither. Python's tests load the module.
add_library(longtune_unit_model STATIC tests/cpp/unit_model/unit_model.cpp)
target_include_directories(longtune_unit_model PUBLIC tests/cpp)
target_link_libraries(longtune_unit_model PUBLIC longtune_cpu)
add_library(longtune_amx_model MODULE tests/cpp/unit_model/module.cpp)
target_link_libraries(longtune_amx_model PRIVATE longtune_unit_model)
target_link_options(longtune_amx_model PRIVATE LINKER:--exclude-libs,ALL)

# One CTest entry for a program's quick suites, and with the label `slow` one for those whose names
# begin with Slow. A process for each case would spend its time loading.
function(longtune_test name folder)
  longtune_sources(tests/cpp/${folder}/*.cpp)
  add_executable(${name} ${sources})
  longtune_unify(${name})
  target_include_directories(${name} PRIVATE tests/cpp)
  longtune_optimize_lightly(${name})
  target_link_libraries(${name} PRIVATE ${ARGN} GTest::gtest_main)
  add_test(NAME ${name} COMMAND ${name} --gtest_brief=1 --gtest_filter=-Slow*)
  add_test(NAME ${name}_slow COMMAND ${name} --gtest_brief=1 --gtest_filter=Slow*)
  set_tests_properties(${name}_slow PROPERTIES LABELS slow)
  # PyTorch's idle threads would spin on the core that another test needs.
  set_tests_properties(${name} ${name}_slow PROPERTIES ENVIRONMENT OMP_WAIT_POLICY=passive)
endfunction()

longtune_test(kernel_tests kernels
  longtune_unit_model longtune_torch_backend longtune_stand_in longtune_libtorch hwy::hwy)
longtune_test(engine_tests engine longtune_engine)
longtune_test(cuda_tests cuda
  longtune_engine longtune_torch_backend longtune_stand_in longtune_libtorch)
target_sources(cuda_tests PRIVATE
  tests/cpp/engine/deferring.cpp tests/cpp/engine/threads.cpp tests/cpp/engine/tiny.cpp)

# Only scripts/fuzz links it. Here it is kept compiling, and is seen by clang-tidy.
add_library(fuzz_targets OBJECT tests/fuzz/parsers.cpp)
target_link_libraries(fuzz_targets PRIVATE longtune_engine)

add_executable(kernel_bench bench/kernels.cpp)
target_link_libraries(kernel_bench PRIVATE longtune_cpu hwy::hwy)
add_library(timed_unit MODULE bench/timed_unit.cpp)
target_link_libraries(timed_unit PRIVATE longtune_cpu)
target_link_options(timed_unit PRIVATE LINKER:--exclude-libs,ALL)
add_executable(step_counts bench/counts.cpp)
target_link_libraries(step_counts PRIVATE longtune_engine)

if(LONGTUNE_PACKAGE AND NOT LONGTUNE_SANITIZE)
  set(trial "${PROJECT_BINARY_DIR}/package_test")
  add_test(NAME package_installs COMMAND ${CMAKE_COMMAND}
    --install "${PROJECT_BINARY_DIR}" --component package --prefix "${trial}/prefix")
  add_test(NAME package_is_usable COMMAND ${CMAKE_CTEST_COMMAND}
    --build-and-test "${PROJECT_SOURCE_DIR}/tests/cpp/package" "${trial}/build"
    --build-generator ${CMAKE_GENERATOR} --build-makeprogram "${CMAKE_MAKE_PROGRAM}"
    --build-options "-DCMAKE_PREFIX_PATH=${trial}/prefix"
    --test-command user)
  set_tests_properties(package_installs PROPERTIES FIXTURES_SETUP package)
  set_tests_properties(package_is_usable PROPERTIES FIXTURES_REQUIRED package)

  # Never built here: it tells clang-tidy and editors how that project's source compiles.
  add_library(package_user OBJECT EXCLUDE_FROM_ALL tests/cpp/package/user.cpp)
  target_link_libraries(package_user PRIVATE longtune::longtune)
endif()
