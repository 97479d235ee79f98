/* An NVIDIA GPU as a device. */
#include "gpu.h"

#include <stdio.h>

status tf_gpu_supports(const struct plan *plan, const struct target *target, int index) {
    const char *arch = tf_string(plan, target->arch);
    if (tf_find_driver())
        return BAD_FILE(
            "this engine was built for %s, which needs an NVIDIA GPU and its driver, and no GPU can be used here",
            arch);
    struct card *card;
    TRY(tf_find_card(index, &card));
    char own[16];
    snprintf(own, sizeof own, "sm_%d", card->capability);
    if (!strcmp(arch, own)) return TRUEFUSE_OK;
    EACH(other, plan->words, target->features)
        if (!strcmp(tf_string(plan, *other), own)) return TRUEFUSE_OK;
    return BAD_FILE(
        "this engine was built for %s, and the %s is %s; rebuild it here with: truefuse convert old.engine -o "
        "new.engine",
        arch, card->name, own);
}

/* ---- Code ---- */

static status open_cubin(engine *engine, const void *code, size_t size, void **handle) {
    (void)engine, (void)size;
    status result = tf_driver_status(cu.ModuleLoadData(handle, code));
    if (result != TRUEFUSE_DEVICE_ERROR) return result;
    return FAIL(result,
                "%s while loading a kernel; if the driver is older than the CUDA release that Triton compiled it "
                "with, upgrade the driver",
                truefuse_last_error());
}

static status find_function(engine *engine, void *handle, const struct kernel *kernel, void **function) {
    CU(ModuleGetFunction(function, handle, tf_string(&engine->plan, kernel->entry)));
    CU(FuncSetAttribute(*function, FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, (int)kernel->shared_bytes));
    return TRUEFUSE_OK;
}

static void close_cubin(engine *engine, void *handle) { (void)engine, cu.ModuleUnload(handle); }

static const struct loader cubins = {open_cubin, find_function, close_cubin};

static status load(engine *engine, int64_t budget, bool are_placed) {
    struct card *card;
    struct gpu *gpu;
    TRY(tf_find_card(engine->device_index, &card));
    NEW(gpu, 0);
    gpu->card = card, engine->loaded = gpu;
    pthread_mutex_init(&gpu->lock, NULL);
    NEW(gpu->was_bound, engine->plan.count.steps);
    ON_CARD(card);
    TRY(tf_load_code(engine, &cubins));
    TRY(tf_open_status_words(engine));
    return are_placed ? TRUEFUSE_OK : tf_place_weights(engine, budget);
}

/* Freeing an arena waits for the work that uses it, and so comes before the code goes. */
static void unload(engine *engine) {
    struct gpu *gpu = tf_gpu_of(engine);
    ON_CARD(gpu->card);
    tf_forget_replays(gpu);
    tf_close_status_words(gpu);
    if (gpu->resident) cu.MemFree(gpu->resident);
    if (gpu->pinned) cu.MemFreeHost(gpu->pinned);
    tf_unload_code(engine, &cubins);
    pthread_mutex_destroy(&gpu->lock);
    free(gpu->was_bound), free(gpu);
}

/* ---- Memory and streams ---- */

static struct card *card_of(const context *context) { return tf_gpu_of(context->engine)->card; }

static status clear(context *context, char *memory, int64_t bytes) {
    ON_CARD(card_of(context));
    if (bytes) CU(MemsetD8Async(memory, 0, (size_t)bytes, tf_stream(context)));
    return TRUEFUSE_OK;
}

static status allocate(context *context, int64_t bytes, enum lifetime lifetime, char **memory) {
    ON_CARD(card_of(context));
    size_t size = (size_t)MAX(bytes, 1);
    char *made;
    void *pool;
    if (lifetime == FOR_THE_CALL) TRY(tf_pool_of(card_of(context), &pool));
    TRY(tf_driver_status(lifetime == FOR_THE_CALL ? cu.MemAllocFromPoolAsync(&made, size, pool, tf_stream(context))
                                                  : cu.MemAlloc(&made, size)));
    *memory = made;
    return lifetime == LASTING_ZEROS ? clear(context, made, bytes) : TRUEFUSE_OK;
}

static void release(context *context, char *memory, enum lifetime lifetime) {
    ON_CARD(card_of(context));
    if (lifetime == FOR_THE_CALL) cu.MemFreeAsync(memory, tf_stream(context));
    else cu.MemFree(memory);
}

static status copy(context *context, void *to, const void *from, int64_t bytes, enum direction direction) {
    ON_CARD(card_of(context));
    __auto_type call = direction == ON_DEVICE ? cu.MemcpyDtoDAsync
                       : direction == TO_HOST ? cu.MemcpyDtoHAsync
                                              : cu.MemcpyHtoDAsync;
    if (bytes) TRY(tf_driver_status(call(to, from, (size_t)bytes, tf_stream(context))));
    if (direction == TO_HOST) CU(StreamSynchronize(tf_stream(context)));
    return TRUEFUSE_OK;
}

static status store(context *context, char *to, uint64_t value) {
    ON_CARD(card_of(context));
    CU(MemsetD32Async(to, (unsigned)value, 1, tf_stream(context)));
    CU(MemsetD32Async(to + 4, (unsigned)(value >> 32), 1, tf_stream(context)));
    return TRUEFUSE_OK;
}

static status synchronize(context *context, bool every_stream) {
    ON_CARD(card_of(context));
    return tf_driver_status(every_stream ? cu.CtxSynchronize() : cu.StreamSynchronize(tf_stream(context)));
}

/* Memory that the driver has never heard of makes it fail. */
static bool can_reach(context *context, const void *memory) {
    ON_CARD(card_of(context));
    int type = 0, index = -1;
    return !cu.PointerGetAttribute(&type, POINTER_ATTRIBUTE_MEMORY_TYPE, memory) && type == MEMORYTYPE_DEVICE &&
           !cu.PointerGetAttribute(&index, POINTER_ATTRIBUTE_DEVICE_ORDINAL, memory) &&
           index == card_of(context)->index;
}

/* The legacy stream cannot be captured. */
static status is_capturing(context *context, bool *answer) {
    int state = 0;
    if (tf_stream(context) != LEGACY_STREAM) {
        ON_CARD(card_of(context));
        CU(StreamIsCapturing(context->stream, &state));
    }
    *answer = state;
    return TRUEFUSE_OK;
}

const struct device tf_gpu = {
    .slot_alignment = GPU_ALIGNMENT,
    .most_trips = 128,
    .load = load,
    .unload = unload,
    .allocate = allocate,
    .release = release,
    .clear = clear,
    .copy = copy,
    .store = store,
    .synchronize = synchronize,
    .can_reach = can_reach,
    .is_capturing = is_capturing,
    .run = tf_gpu_run,
    .step = tf_gpu_step,
    .check = tf_gpu_check,
};
