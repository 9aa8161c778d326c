cmake_minimum_required(VERSION 3.24)
project(user LANGUAGES CXX)

find_package(longtune REQUIRED)
add_executable(user user.cpp)
target_link_libraries(user PRIVATE longtune::longtune)
