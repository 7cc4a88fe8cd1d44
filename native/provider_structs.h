/* Reads the structs in which apps give the options of CUDA, TensorRT, OpenVINO and MIGraphX.
 *
 * Each becomes the options that a Python app would give. A field that has its default is left out.
 */
#pragma once

#include "map.h"
#include "ort.h"

/* These have the layouts of OrtCUDAProviderOptions, OrtTensorRTProviderOptions and
 * OrtMIGraphXProviderOptions. tests/native/test_library.py compares them with ORT's header. */

struct cuda_struct {
    int device_id, cudnn_conv_algo_search;
    size_t gpu_mem_limit;
    int arena_extend_strategy, do_copy_in_default_stream, has_user_compute_stream;
    void *user_compute_stream, *default_memory_arena_cfg;
    int tunable_op_enable, tunable_op_tuning_enable, tunable_op_max_tuning_duration_ms;
};

struct tensorrt_struct {
    int device_id, has_user_compute_stream;
    void *user_compute_stream;
    int trt_max_partition_iterations, trt_min_subgraph_size;
    size_t trt_max_workspace_size;
    int trt_fp16_enable, trt_int8_enable;
    const char *trt_int8_calibration_table_name;
    int trt_int8_use_native_calibration_table, trt_dla_enable, trt_dla_core, trt_dump_subgraphs;
    int trt_engine_cache_enable;
    const char *trt_engine_cache_path;
    int trt_engine_decryption_enable;
    const char *trt_engine_decryption_lib_path;
    int trt_force_sequential_engine_build;
};

struct migraphx_struct {
    int device_id, migraphx_fp16_enable, migraphx_fp8_enable, migraphx_int8_enable;
    int migraphx_use_native_calibration_table;
    const char *migraphx_int8_calibration_table_name;
    int migraphx_save_compiled_model;
    const char *migraphx_save_model_path;
    int migraphx_load_compiled_model;
    const char *migraphx_load_model_path;
    bool migraphx_exhaustive_tune;
    size_t migraphx_mem_limit;
    int migraphx_arena_extend_strategy;
};

void set_device_id(struct map *options, int device_id);
void read_cuda_struct(const struct cuda_struct *given, struct map *options);
void read_tensorrt_struct(const struct tensorrt_struct *given, struct map *options);

/* The functions that return a bool return false if the options cannot be known. */
bool read_migraphx_struct(const struct runtime *runtime, const struct migraphx_struct *given,
                          struct map *options);

/* Reads back the options that ORT has made of an OrtOpenVINOProviderOptions. */
bool read_openvino_options(const struct runtime *runtime, word session_options,
                           struct map *options);

/* CUDA's and TensorRT's V2 structs have a private layout. `append_position` is that of the function
 * that takes the struct, and tells which of the two it is. */
bool read_v2_struct(const struct runtime *runtime, int append_position, word given,
                    struct map *options);
bool append_v2_struct(const struct runtime *runtime, int append_position, word session_options,
                      const struct map *options);

/* Makes the app's call of a function that creates, updates or releases a V2 struct. */
word v2_struct_call(const struct runtime *runtime, int position, const word *arguments);
