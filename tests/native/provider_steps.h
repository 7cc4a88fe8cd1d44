/* The steps of app.c that add providers and custom operators, in each of ORT's ways. */

/* The step "option" collects these for the next provider. */
static const char *keys[16], *values[16];
static size_t option_count;

/* The first three are the same in both V2 structs, whose layout is otherwise private. */
struct v2_start {
    int device_id, has_user_compute_stream;
    void *user_compute_stream;
};

static void add_plugin(const char *name, const char *file) {
    const OrtEpDevice *const *devices;
    size_t count, at = 0;
    if (file) CHECK(RegisterExecutionProviderLibrary(env, name, file));
    CHECK(GetEpDevices(env, &devices, &count));
    while (at < count && strcmp(ort->EpDevice_EpName(devices[at]), name)) at++;
    if (at == count) exit(10);
    CHECK(SessionOptionsAppendExecutionProvider_V2(options, env, devices + at, 1, keys, values,
                                                   option_count));
}

/* The way "node" sets the device as onnxruntime-node does, and "own" brings a copy of a struct. */
static void add_cuda(const char *way) {
    if (strcmp(way, "struct") == 0) {
        OrtCUDAProviderOptions given = {.device_id = 1,
                                        .cudnn_conv_algo_search = OrtCudnnConvAlgoSearchHeuristic,
                                        .gpu_mem_limit = 1 << 30,
                                        .do_copy_in_default_stream = 1};
        CHECK(SessionOptionsAppendExecutionProvider_CUDA(options, &given));
        return;
    }
    OrtCUDAProviderOptionsV2 *given, *used;
    CHECK(CreateCUDAProviderOptions(&given));
    if (option_count) CHECK(UpdateCUDAProviderOptions(given, keys, values, option_count));
    if (strcmp(way, "node") == 0) ((struct v2_start *)given)->device_id = 1;
    if (strcmp(way, "stream") == 0)
        CHECK(UpdateCUDAProviderOptionsWithValue(given, "user_compute_stream", (void *)0x10000));
    size_t size = malloc_usable_size(given);
    used = strcmp(way, "own") == 0 ? memcpy(malloc(size), given, size) : given;
    CHECK(SessionOptionsAppendExecutionProvider_CUDA_V2(options, used));
    if (used != given) free(used);
    ort->ReleaseCUDAProviderOptions(given);
}

static void add_tensorrt(const char *way) {
    if (strcmp(way, "struct") == 0) {
        OrtTensorRTProviderOptions given = {.trt_max_partition_iterations = 1000,
                                            .trt_min_subgraph_size = 5,
                                            .trt_max_workspace_size = 1ULL << 32,
                                            .trt_fp16_enable = 1,
                                            .trt_engine_cache_enable = 1,
                                            .trt_engine_cache_path = "own"};
        CHECK(SessionOptionsAppendExecutionProvider_TensorRT(options, &given));
        return;
    }
    OrtTensorRTProviderOptionsV2 *given;
    CHECK(CreateTensorRTProviderOptions(&given));
    if (option_count) CHECK(UpdateTensorRTProviderOptions(given, keys, values, option_count));
    if (strcmp(way, "node") == 0) ((struct v2_start *)given)->device_id = 1;
    if (strcmp(way, "stream") == 0)
        CHECK(
            UpdateTensorRTProviderOptionsWithValue(given, "user_compute_stream", (void *)0x10000));
    CHECK(SessionOptionsAppendExecutionProvider_TensorRT_V2(options, given));
    ort->ReleaseTensorRTProviderOptions(given);
}

static void add_openvino(const char *way, const char *cache) {
    OrtOpenVINOProviderOptions given = {.device_type = "CPU", .cache_dir = cache};
    OrtStatus *(*exported)(OrtSessionOptions *, const char *) =
        dlsym(library, "OrtSessionOptionsAppendExecutionProvider_OpenVINO");
    if (failed(strcmp(way, "struct") == 0
                   ? ort->SessionOptionsAppendExecutionProvider_OpenVINO(options, &given)
                   : exported(options, "CPU")))
        exit(3);
}

static void provider_step(const char *name, const char *first, const char *second) {
    void *handle;
    if (IS("option")) {
        keys[option_count] = first;
        values[option_count++] = second;
        return;
    }
    if (IS("plugin")) add_plugin(first, second);
    if (IS("register")) CHECK(RegisterExecutionProviderLibrary(env, first, second));
    if (IS("cuda")) add_cuda(first);
    if (IS("tensorrt")) add_tensorrt(first);
    if (IS("old_openvino")) add_openvino(first, second);
    if (IS("policy")) CHECK(SessionOptionsSetEpSelectionPolicy(options, atoi(first)));
    if (IS("operators")) CHECK(RegisterCustomOpsLibrary_V2(options, first));
    if (IS("old_operators")) CHECK(RegisterCustomOpsLibrary(options, first, &handle));
    option_count = 0;
}
