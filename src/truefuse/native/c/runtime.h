/* Engines, contexts, and what they need from a device. */
#pragma once

#include <stdatomic.h>

#include "sizes.h"

typedef truefuse_engine engine;
typedef truefuse_context context;

#define SEED_NAME "truefuse.seed"

/* ---- Binding: a segment's sizes and arguments as numbers ---- */

/* An argument is an offset from one of a call's base addresses. A segment's reads and outputs follow FIRST_TENSOR. */
enum base { ABSOLUTE, SLOTS, ZEROES, STATUS_WORD, RING, FIRST_TENSOR };

struct place {
    int64_t offset;
    uint32_t base;
    uint32_t array; /* the weight to copy there, if the base is RING */
};

struct bound_launch {
    const struct launch *launch;
    const struct kernel *kernel;
    void *function;
    int64_t grid[3];
    bool is_skipped;
    int64_t *numbers; /* the scalars, and then each map's offset, shape and strides */
    struct place *places;
};

/* `trips` copies of a segment's launches, in one block of memory. */
struct bound {
    int64_t slot_bytes, zeroed_bytes;
    uint32_t count, per_trip;
    struct bound_launch *launches;
    size_t key_length;
    int64_t *key;
};

/* A segment to run on the context's `bases`. If it is the body of `loop`, it is unrolled `trips` times, and each row
   output has room for that many, each aligned. */
struct job {
    const struct step *segment, *loop;
    uint32_t trips;
};

/* Puts all that binding the job depends on in the context's `key`, and gives its length. */
size_t tf_make_key(context *context, struct job job);
bool tf_has_key(const struct bound *bound, const context *context, size_t length);
/* After tf_make_key(). free() frees the result. */
status tf_bind(context *context, struct job job, size_t key_length, struct bound **bound);

static inline char *tf_address(char *const *bases, struct place place) {
    return (char *)((uintptr_t)bases[place.base] + (uintptr_t)place.offset);
}

/* ---- Devices ---- */

enum lifetime { FOR_THE_CALL, LASTING, LASTING_ZEROS };
enum direction { ON_DEVICE, FROM_HOST, TO_HOST };
/* Whose failed checks to report. UNOWNED are those that no caller waits for, such as a replayed capture's. */
enum checks { FINISHED, AWAITED, UNOWNED };

/* Calls with a context are ordered on its `stream`. */
struct device {
    int64_t slot_alignment;
    uint32_t most_trips;
    /* `budget` is as in the options. Weights that `are_placed` already lie on the device. */
    status (*load)(engine *engine, int64_t budget, bool are_placed);
    void (*unload)(engine *engine);
    status (*allocate)(context *context, int64_t bytes, enum lifetime lifetime, char **memory);
    void (*release)(context *context, char *memory, enum lifetime lifetime);
    /* Zeroes state that was kept across a reset. NULL where new zeros cost less, and the state is freed. */
    status (*clear)(context *context, char *memory, int64_t bytes);
    /* A copy to the host waits. */
    status (*copy)(context *context, void *to, const void *from, int64_t bytes, enum direction direction);
    /* Stores by value, so that a capture keeps it. */
    status (*store)(context *context, char *to, uint64_t value);
    status (*synchronize)(context *context, bool every_stream);
    bool (*can_reach)(context *context, const void *memory);
    status (*is_capturing)(context *context, bool *is_capturing);
    status (*run)(context *context, struct job job);
    /* Runs one launch at a time, and calls tf_after_launch() or fills the watcher's `seconds`. */
    status (*step)(context *context, struct job job);
    status (*check)(context *context, uint64_t caller, enum checks checks);
};

extern const struct device tf_cpu, tf_gpu;

/* Whether a target of that kind can be used, and if not why. */
status tf_cpu_supports(const struct plan *plan, const struct target *target);
status tf_gpu_supports(const struct plan *plan, const struct target *target, int index);
bool tf_cpu_has(const char *feature);
/* TRUEFUSE_NUM_THREADS, `wanted` or OMP_NUM_THREADS, but at most `allowed`, or if that is 0 the cores at hand. */
status tf_thread_count(int wanted, int allowed, int *count);
/* Lets the threads that a call on a CPU has been using go to sleep. */
void tf_leave_team(context *context);

/* ---- Code, which engines share by content ---- */

struct loader {
    status (*open)(engine *engine, const void *code, size_t size, void **handle);
    status (*find)(engine *engine, void *handle, const struct kernel *kernel, void **function);
    void (*close)(engine *engine, void *handle);
};

extern const struct loader tf_shared_libraries;

status tf_load_code(engine *engine, const struct loader *loader);
void tf_unload_code(engine *engine, const struct loader *loader);

/* ---- Engines ---- */

struct bindings {
    truefuse_binding *list;
    tensor_id *tensors; /* of the entry point's first variant */
    int count;
};

struct entry_point {
    const struct entry *entry;
    const struct program *program; /* of its first variant */
    struct bindings inputs, outputs;
    tensor_id seed;
    bool has_state;
};

struct truefuse_engine {
    atomic_size_t references;
    struct plan plan;
    const struct device *device;
    void *loaded; /* the device's own */
    int device_index;
    char **arrays;
    bool *is_streamed; /* for each array, or NULL */
    void **functions;
    struct module **modules; /* for each kernel */
    struct entry_point *entries;
    struct bindings state;
    void *file;
    size_t file_size;
};

/* The engine has an open plan and its `arrays`. */
status tf_engine_start(engine *engine, const truefuse_options *options, bool are_placed);
status tf_engine_new(const void *tables, size_t size, engine **made);
status tf_find_entry(const engine *engine, const char *name, const struct entry_point **found);
status tf_find_binding(const struct bindings *bindings, const char *role, const char *name, tensor_id *found);
/* Gives an array its tensor's order, or with `to_row_major` the other way round. */
void tf_rearrange(const struct plan *plan, const struct tensor *tensor, const int64_t *shape, char *to,
                  const char *from, bool to_row_major);
bool tf_is_row_major(const struct plan *plan, const struct tensor *tensor);

/* ---- Contexts ---- */

/* Memory for one call, which several tensors may share. */
struct block {
    size_t references;
    char *memory;
    int64_t room;
};

/* A tensor during a call. Without a `block` its memory is someone else's. */
struct value {
    struct block *block;
    char *data;
    int64_t bytes, *shape;
};

struct buffer {
    char *memory;
    int64_t room;
};

/* An input or an output of an entry point. The call reads or writes `data`. The rest is for the public calls. */
struct port {
    char *data;
    int64_t bytes, *shape;
    bool is_set, is_on_device;
    char *given, *shown;
    int64_t capacity;
    struct buffer own, spare, rearranged;
};

struct state {
    struct buffer now, next;
    bool has_shape, is_spoilt, is_in_place, is_swapped;
    int64_t *shape;
};

/* How the Python package takes part in a call. engine/execution/native.py mirrors it. */
enum event { ALLOCATE, POLL, BEFORE_SEGMENT, AFTER_LAUNCH, PROFILED };

struct watcher {
    void (*notify)(int event);
    int64_t steps;   /* whether to run one launch at a time */
    int64_t repeats; /* how often to time each launch, if at all */
    int64_t polls;   /* whether to ask before each segment, or only now and then */
    int64_t proceed; /* the answer: the call stops unless this is set */
    int64_t segment, position;
    void *data; /* a shape and then the memory for it, the addresses of arguments, or seconds by launch */
    const int64_t *symbols;
};

struct truefuse_context {
    engine *engine;
    const struct plan *plan;
    const struct device *device;
    uint64_t serial;
    struct sizes sizes;
    struct value *values;
    struct port *ports;
    struct state *states;
    int64_t *shapes, *key;
    char **bases, **arguments;
    int64_t *parameters;

    const struct entry_point *entry;
    const struct variant *variant;
    void *stream;
    int threads;
    /* Sets the `data` of an output that is not state, given its `shape` and `bytes`. */
    status (*place)(context *context, uint32_t position, struct port *port);
    struct watcher *watcher;
    bool has_started, has_called, is_pending, is_captured;
    atomic_bool is_stopped;
    int64_t polled_at;

    bool has_seed, uses_engine_order;
    uint64_t seed;

    struct bound **bound; /* a CPU's last binding of each segment */
    int team;             /* the call's number in the pool, plus one */
    _Alignas(ALIGNMENT) int32_t status_word;
};

/* Makes the `variant` the first that takes the shapes of the ports and the state, and gives its symbols values. */
status tf_choose_variant(context *context);
/* Runs that variant on the ports and the state. */
status tf_call(context *context);
/* Gives memory to the variant's result at `position`. */
status tf_place_result(context *context, uint32_t position, struct value *value);
status tf_wrong_shape(const struct plan *plan, const struct tensor *tensor, const int64_t *shape, uint32_t rank);
status tf_failed_check(const struct plan *plan, const struct variant *variant, int32_t word);
/* As the device's `check`. A failure spoils the state. */
status tf_check(context *context, uint64_t caller, enum checks checks);
status tf_move_to_stream(context *context, void *stream);
status tf_reserve(context *context, struct buffer *buffer, int64_t bytes, enum lifetime lifetime);
void tf_discard(context *context, struct buffer *buffer);
void tf_swap_buffers(struct state *state);

/* Runs the variant's program, whose inputs have their values. */
status tf_walk(context *context, const struct program *program);
status tf_assume(context *context, const struct step *step);
status tf_notify(context *context, enum event event, int64_t position, void *data);
status tf_after_launch(context *context, const struct bound *bound, uint32_t position);

static inline const struct program *tf_program(const context *context) {
    return &context->plan->programs[context->variant->program];
}

static inline const struct step *tf_only_segment(const context *context) {
    return context->plan->only_segments[context->variant - context->plan->variants];
}

static inline const struct step_facts *tf_facts(const struct plan *plan, const struct step *step) {
    return &plan->step_facts[step - plan->steps];
}
