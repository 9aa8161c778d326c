enable_testing()

# One CTest entry for a whole program, since a process for each case would spend its time loading.
function(longtune_test name folder)
  longtune_sources(tests/cpp/${folder}/*.cpp)
  add_executable(${name} ${sources})
  longtune_unify(${name})
  target_include_directories(${name} PRIVATE tests/cpp)
  target_compile_options(${name} PRIVATE $<$<CONFIG:Release>:-O1>) # Quicker to compile.
  target_link_libraries(${name} PRIVATE ${ARGN} GTest::gtest_main)
  add_test(NAME ${name} COMMAND ${name} --gtest_brief=1)
endfunction()

longtune_test(kernel_tests kernels longtune_cpu longtune_torch_backend hwy::hwy)
longtune_test(engine_tests engine longtune_engine)

add_executable(kernel_bench bench/kernels.cpp)
target_link_libraries(kernel_bench PRIVATE longtune_cpu hwy::hwy)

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
