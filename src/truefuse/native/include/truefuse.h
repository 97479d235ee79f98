/* libtruefuse runs engine files. It needs only libc, and the NVIDIA driver for an engine that was built for a GPU.

       cc app.c $(truefuse config --cflags --libs)

   Errors      A call that can fail returns TRUEFUSE_OK, which is zero, or another status. truefuse_last_error() then
               has the reason. No call aborts, prints or exits, and the engine and the context stay usable.
   Threads     Any number of threads may share an engine. A context belongs to one thread at a time.
   Ownership   The caller frees engines and contexts, in any order, and keeps the memory that it passes in.
               Every pointer that comes out belongs to the library.
   Trust       Loading checks the whole file, and refuses a damaged one. But an engine holds machine code, so it must be
               trusted like any other program. */
#ifndef TRUEFUSE_H
#define TRUEFUSE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TRUEFUSE_API __attribute__((visibility("default")))

typedef enum {
    TRUEFUSE_OK = 0,
    TRUEFUSE_INVALID_INPUT = 1, /* an argument, a shape, or a value that the model checks, such as an index */
    TRUEFUSE_INVALID_FILE = 2,  /* unreadable, damaged, of another format, or built for another machine */
    TRUEFUSE_OUT_OF_MEMORY = 3,
    TRUEFUSE_DEVICE_ERROR = 4,
    TRUEFUSE_STOPPED = 5 /* by truefuse_context_stop() */
} truefuse_status;

/* The reason for this thread's last failure, in UTF-8. It lasts until the thread's next one. */
TRUEFUSE_API const char *truefuse_last_error(void);

/* ---- Engines: code and weights, which never change. All that they give out lasts as long as they do. ---- */

typedef struct truefuse_engine truefuse_engine;

/* Start from TRUEFUSE_DEFAULT_OPTIONS, so that a program keeps working when fields are added. */
typedef struct {
    size_t size;           /* of this struct */
    int device;            /* which GPU; an engine for a CPU ignores it */
    int map_file;          /* share a CPU's weights with other processes; the file must then not be written in place */
    int64_t weight_budget; /* the bytes of a GPU's memory that weights may take, or -1; the rest are streamed */
} truefuse_options;

#define TRUEFUSE_DEFAULT_OPTIONS {sizeof(truefuse_options), 0, 0, -1}

/* Of a file with several targets, these load the first that runs here. `options` may be NULL. `data` is copied. */
TRUEFUSE_API truefuse_status truefuse_engine_load(const char *path, int device, truefuse_engine **engine);
TRUEFUSE_API truefuse_status truefuse_engine_load_file(const char *path, const truefuse_options *options,
                                                       truefuse_engine **engine);
TRUEFUSE_API truefuse_status truefuse_engine_load_memory(const void *data, size_t size, const truefuse_options *options,
                                                         truefuse_engine **engine);
/* Its memory goes once its contexts have been freed too. NULL is allowed. */
TRUEFUSE_API void truefuse_engine_free(truefuse_engine *engine);

/* Such as "avx2" or "sm_90". */
TRUEFUSE_API const char *truefuse_engine_target(const truefuse_engine *engine);
/* The index of its GPU, or -1 for a CPU. */
TRUEFUSE_API int truefuse_engine_device(const truefuse_engine *engine);
/* A JSON object. Its key "verified" says whether the build was checked against the model. */
TRUEFUSE_API const char *truefuse_engine_metadata(const truefuse_engine *engine);
/* The name of an entry point, or NULL past the last. Most engines have only "main". */
TRUEFUSE_API const char *truefuse_engine_entry(const truefuse_engine *engine, int index);

typedef struct {
    const char *name;
    const char *dtype; /* as NumPy and ml_dtypes name it: "float32", "bfloat16", "int64", "bool", ... */
    int item_size;     /* in bytes */
    int rank;
    const int64_t *shape; /* -1 where the size varies */
    const int64_t *min_shape, *opt_shape;
    const int64_t *max_shape; /* -1 where there is no limit */
    const int64_t *order;     /* the axes from outermost to innermost, as the kernels lay them out */
} truefuse_binding;

/* `entry` names an entry point, and NULL is the first. The state and the seed are not among its inputs and outputs. */
TRUEFUSE_API truefuse_status truefuse_engine_get_inputs(const truefuse_engine *engine, const char *entry,
                                                        const truefuse_binding **bindings, int *count);
TRUEFUSE_API truefuse_status truefuse_engine_get_outputs(const truefuse_engine *engine, const char *entry,
                                                         const truefuse_binding **bindings, int *count);
TRUEFUSE_API truefuse_status truefuse_engine_get_state(const truefuse_engine *engine, const truefuse_binding **bindings,
                                                       int *count);

/* ---- Contexts: the inputs, outputs and state of one caller. What is set stays set from run to run. ---- */

typedef struct truefuse_context truefuse_context;

TRUEFUSE_API truefuse_status truefuse_context_create(truefuse_engine *engine, truefuse_context **context);
/* On a GPU, work that is still queued may hold it up. NULL is allowed. */
TRUEFUSE_API void truefuse_context_free(truefuse_context *context);

/* Chooses the entry point that later calls refer to. Each has its own inputs and outputs. All share the state. */
TRUEFUSE_API truefuse_status truefuse_context_select(truefuse_context *context, const char *entry);

/* `data` is dense and row-major, has the binding's dtype, and is read by each run. `shape` is copied.
   It may be an output of the last run. For a GPU it may be device or host memory, and must last until the run's work
   is done. A run copies what is on the host for a GPU, or does not start at a multiple of 16 bytes. */
TRUEFUSE_API truefuse_status truefuse_context_set_input(truefuse_context *context, const char *name, const void *data,
                                                        const int64_t *shape, int rank);
/* Has runs write an output into `capacity` bytes of the caller's, or with NULL into the context's own memory again.
   They lie on the engine's device, start at a multiple of 16, and overlap no input and no other output. */
TRUEFUSE_API truefuse_status truefuse_context_set_output(truefuse_context *context, const char *name, void *data,
                                                         size_t capacity);
/* Makes random operators draw the same numbers in each run, or with NULL new ones again. For a captured run, set the
   input "truefuse.seed" to an int64 scalar on the GPU instead, and change that between replays. */
TRUEFUSE_API truefuse_status truefuse_context_set_seed(truefuse_context *context, const uint64_t *seed);
/* How many threads a run on a CPU uses, up to the CPUs that the process may run on. Zero is the default:
   OMP_NUM_THREADS, or all of those. TRUEFUSE_NUM_THREADS overrides both. */
TRUEFUSE_API truefuse_status truefuse_context_set_threads(truefuse_context *context, int threads);
/* With `enabled`, all arrays are laid out in their binding's `order`. Otherwise they are row-major, and one with
   another order, such as a channels-last image, is rearranged on the host at each run. */
TRUEFUSE_API truefuse_status truefuse_context_use_engine_order(truefuse_context *context, int enabled);

/* On a CPU, `stream` is NULL and the work is done on return. On a GPU it is queued on that CUstream or cudaStream_t;
   only branches, loops and sizes that depend on data make it wait. A model without those may be captured in the
   caller's graph, if every input and output is the caller's and on the GPU. The engine must outlive that graph. */
TRUEFUSE_API truefuse_status truefuse_context_run(truefuse_context *context, void *stream);
/* Waits for `stream`, and reports a check that failed in this context's runs on it, or in a replayed capture. */
TRUEFUSE_API truefuse_status truefuse_context_synchronize(truefuse_context *context, void *stream);
/* The one call that any thread may make. The run now under way, if any, ends at its next branch or trip of a loop. */
TRUEFUSE_API void truefuse_context_stop(truefuse_context *context);

/* The shape that an output will have for the inputs now set, until the next run. It fails if that depends on data. */
TRUEFUSE_API truefuse_status truefuse_context_infer_output(truefuse_context *context, const char *name,
                                                           const int64_t **shape, int *rank);
/* An output of the last run, on the engine's device. It lasts until the next run. Each result pointer may be NULL. */
TRUEFUSE_API truefuse_status truefuse_context_get_output(truefuse_context *context, const char *name, const void **data,
                                                         const int64_t **shape, int *rank);
/* Waits for the last run, and copies an output to the host. */
TRUEFUSE_API truefuse_status truefuse_context_copy_output(truefuse_context *context, const char *name, void *host,
                                                          size_t capacity);

/* State passes from run to run, and starts as zeros. Its sizes follow from the other inputs where they can, and are
   otherwise the largest that the engine takes, or the smallest if there is no limit. If a run fails once it has
   started, the state that it writes must be set or reset. These two copy from and to the host, and wait.
   With a NULL `host`, truefuse_context_get_state() gives only the shape, which lasts until the state changes. */
TRUEFUSE_API truefuse_status truefuse_context_set_state(truefuse_context *context, const char *name, const void *host,
                                                        const int64_t *shape, int rank);
TRUEFUSE_API truefuse_status truefuse_context_get_state(truefuse_context *context, const char *name, void *host,
                                                        size_t capacity, const int64_t **shape, int *rank);
/* Makes the state as it was at first. On a GPU the context keeps the memory for the runs to come. */
TRUEFUSE_API truefuse_status truefuse_context_reset(truefuse_context *context);

/* ---- Generation, with an engine that truefuse.generation built. ---- */

#define TRUEFUSE_FROM_MODEL (-1)

/* The settings have transformers' names. Start from TRUEFUSE_DEFAULT_GENERATION, which takes each from the generation
   config that the engine was saved with, and set `max_new_tokens`. */
typedef struct {
    size_t size; /* of this struct */
    int64_t max_new_tokens, min_new_tokens, top_k;
    float temperature, top_p, min_p, repetition_penalty;
    int do_sample, end_token_count;
    const int64_t *end_tokens; /* NULL for the model's */
    uint64_t seed;
    /* Is given each step's token for every row, and ends the call early with a result other than zero. May be NULL. */
    int (*on_tokens)(const int64_t *tokens, void *user);
    void *user;
} truefuse_generation;

#define TRUEFUSE_DEFAULT_GENERATION {sizeof(truefuse_generation), 0, -1, -1, -1, -1, -1, -1, -1, 0, NULL, 0, NULL, NULL}

/* Continues `rows` prompts of `length` tokens, and waits for the result. All arrays are on the host. `mask` is zero at
   the padding on the left, or NULL. `tokens` gets max_new_tokens for each row, of which `counts` says how many came,
   an end token included. An encoder-decoder model first needs the inputs of the entry point "encode" set. Its prompts
   are the decoder's, or NULL with a length of 1 for the start token. */
TRUEFUSE_API truefuse_status truefuse_context_generate(truefuse_context *context, const truefuse_generation *how,
                                                       const int64_t *prompts, const uint8_t *mask, int64_t rows,
                                                       int64_t length, int64_t *tokens, int64_t *counts, void *stream);

#ifdef __cplusplus
}
#endif

#endif
