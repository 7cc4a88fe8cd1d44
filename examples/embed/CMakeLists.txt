cmake_minimum_required(VERSION 3.18)
project(embed C)

find_package(ortcache 0.3 REQUIRED)
# Not every build of onnxruntime comes with a CMake package.
find_library(ONNXRUNTIME onnxruntime REQUIRED)
find_path(ONNXRUNTIME_HEADERS onnxruntime_c_api.h REQUIRED
          PATH_SUFFIXES onnxruntime onnxruntime/core/session)

add_executable(embed embed.c)
target_include_directories(embed PRIVATE "${ONNXRUNTIME_HEADERS}")
target_link_libraries(embed PRIVATE ortcache::ortcache "${ONNXRUNTIME}")
