/* The public calls on a context. They bring the caller's arrays into the form that the kernels take, and back. */
#include <errno.h>
#include <sys/random.h>

#include "runtime.h"

#define NEED(pointer)                                                             \
    do {                                                                          \
        if (!(pointer)) return BAD_INPUT("%s: `%s` is NULL", __func__, #pointer); \
    } while (0)

static atomic_uint_fast64_t serials;

static status fill_context(context *context) {
    const struct plan *plan = context->plan;
    size_t state_rank = 0;
    for (uint32_t i = 0; i < plan->count.states; i++) state_rank += plan->tensors[plan->state_tensors[i]].shape.count;
    TRY(tf_sizes_open(&context->sizes, plan));
    NEW(context->values, plan->count.tensors);
    NEW(context->ports, plan->count.tensors);
    NEW(context->states, plan->count.states);
    NEW(context->shapes, 2 * plan->total_rank + state_rank);
    NEW(context->key, (size_t)1 + plan->count.sizes + plan->count.launches);
    NEW(context->bases, FIRST_TENSOR + plan->most_tensors);
    NEW(context->arguments, plan->most_parameters + 2);
    NEW(context->parameters, plan->most_parameters + 2);
    NEW(context->bound, plan->count.steps);
    for (tensor_id tensor = 0; tensor < plan->count.tensors; tensor++) {
        context->values[tensor].shape = context->shapes + plan->tensor_facts[tensor].shape_at;
        context->ports[tensor].shape = context->values[tensor].shape + plan->total_rank;
    }
    int64_t *shape = context->shapes + 2 * plan->total_rank;
    for (uint32_t i = 0; i < plan->count.states; shape += plan->tensors[plan->state_tensors[i++]].shape.count)
        context->states[i].shape = shape;
    return plan->on_gpu ? TRUEFUSE_OK : tf_thread_count(0, 0, &context->threads);
}

static void free_state(context *context) {
    for (struct state *state = context->states; state < context->states + context->plan->count.states; state++)
        tf_discard(context, &state->now), tf_discard(context, &state->next);
}

status truefuse_context_create(engine *engine, context **made) {
    NEED(made);
    *made = NULL;
    NEED(engine);
    context *context;
    NEW(context, 0);
    atomic_fetch_add(&engine->references, 1);
    context->engine = engine, context->plan = &engine->plan, context->device = engine->device;
    context->entry = engine->entries, context->serial = atomic_fetch_add(&serials, 1) + 1;
    status result = fill_context(context);
    if (result) truefuse_context_free(context);
    else *made = context;
    return result;
}

void truefuse_context_free(context *context) {
    if (!context) return;
    const struct plan *plan = context->plan;
    if (context->states) free_state(context);
    for (struct port *port = context->ports; port && port < context->ports + plan->count.tensors; port++)
        tf_discard(context, &port->own), tf_discard(context, &port->spare), tf_discard(context, &port->rearranged);
    for (uint32_t i = 0; context->bound && i < plan->count.steps; i++) free(context->bound[i]);
    tf_sizes_close(&context->sizes);
    free(context->values), free(context->ports), free(context->states), free(context->shapes), free(context->key);
    free(context->bases), free(context->arguments), free(context->parameters), free(context->bound);
    truefuse_engine_free(context->engine);
    free(context);
}

/* ---- Settings ---- */

status truefuse_context_select(context *context, const char *entry) {
    NEED(context);
    return tf_find_entry(context->engine, entry, &context->entry);
}

status truefuse_context_set_seed(context *context, const uint64_t *seed) {
    NEED(context);
    context->has_seed = seed != NULL, context->seed = seed ? *seed : 0;
    for (uint32_t i = 0; i < context->plan->target->entries.count; i++)
        if (context->engine->entries[i].seed != NONE) context->ports[context->engine->entries[i].seed].is_set = false;
    return TRUEFUSE_OK;
}

status truefuse_context_set_threads(context *context, int threads) {
    NEED(context);
    if (threads < 0) return BAD_INPUT("the number of threads cannot be negative, and is %d", threads);
    return tf_thread_count(threads, 0, &context->threads);
}

status truefuse_context_use_engine_order(context *context, int enabled) {
    NEED(context);
    context->uses_engine_order = enabled;
    return TRUEFUSE_OK;
}

void truefuse_context_stop(context *context) {
    if (context) atomic_store(&context->is_stopped, true);
}

/* ---- Inputs and outputs ---- */

static const struct tensor *tensor_of(const context *context, const struct port *port) {
    return &context->plan->tensors[port - context->ports];
}

static const char *name_of(const context *context, const struct port *port) {
    return tf_string(context->plan, tensor_of(context, port)->name);
}

static bool needs_rearranging(const context *context, const struct tensor *tensor) {
    return !context->uses_engine_order && !tf_is_row_major(context->plan, tensor);
}

static status check_shape(const context *context, const struct tensor *tensor, const int64_t *shape, int rank) {
    if (rank < 0 || rank > MAX_RANK || (rank && !shape))
        return BAD_INPUT("'%s' is given no shape, or the rank %d", tf_string(context->plan, tensor->name), rank);
    bool fits = (uint32_t)rank == tensor->shape.count;
    for (int axis = 0; axis < rank; axis++) fits &= shape[axis] >= 0;
    if (!fits) return tf_wrong_shape(context->plan, tensor, shape, (uint32_t)rank);
    return tf_bytes(tensor, shape) < MAX_BYTES ? TRUEFUSE_OK : TOO_LARGE();
}

status truefuse_context_set_input(context *context, const char *name, const void *data, const int64_t *shape,
                                  int rank) {
    NEED(context);
    tensor_id id = context->entry->seed;
    if (id == NONE || !name || strcmp(name, SEED_NAME))
        TRY(tf_find_binding(&context->entry->inputs, "input", name, &id));
    const struct tensor *tensor = &context->plan->tensors[id];
    struct port *port = &context->ports[id];
    port->is_set = false;
    TRY(check_shape(context, tensor, shape, rank));
    if ((port->bytes = tf_bytes(tensor, shape))) NEED(data);
    for (int axis = 0; axis < rank; axis++) port->shape[axis] = shape[axis];
    port->given = (char *)data, port->is_set = true;
    port->is_on_device = !port->bytes || context->device->can_reach(context, data);
    return TRUEFUSE_OK;
}

status truefuse_context_set_output(context *context, const char *name, void *data, size_t capacity) {
    NEED(context);
    tensor_id id;
    TRY(tf_find_binding(&context->entry->outputs, "output", name, &id));
    if ((uintptr_t)data % ALIGNMENT)
        return BAD_INPUT("the buffer for output '%s' needs an address that is a multiple of %d", name, ALIGNMENT);
    if (data && !context->device->can_reach(context, data))
        return BAD_INPUT("the buffer for output '%s' is not on the GPU; use truefuse_context_copy_output()", name);
    context->ports[id].given = data, context->ports[id].capacity = (int64_t)MIN(capacity, (size_t)MAX_BYTES);
    return TRUEFUSE_OK;
}

static status not_in_a_capture(const char *role, const char *name) {
    return BAD_INPUT("this call cannot be captured in a CUDA graph\n  cause: %s '%s' would be copied, or is not the "
                     "caller's\n  fix: give it aligned memory on the GPU, in the engine's order",
                     role, name);
}

/* Copies an array to or from the engine's order. A GPU's goes by way of the host. */
static status rearrange(context *context, const struct tensor *tensor, const int64_t *shape, char *to, bool to_device,
                        const char *from, bool from_device, bool to_row_major) {
    int64_t bytes = tf_bytes(tensor, shape);
    if (!context->plan->on_gpu) return tf_rearrange(context->plan, tensor, shape, to, from, to_row_major), TRUEFUSE_OK;
    char *host;
    NEW(host, 2 * bytes);
    status result = from_device ? context->device->copy(context, host, from, bytes, TO_HOST) : TRUEFUSE_OK;
    if (!result)
        tf_rearrange(context->plan, tensor, shape, to_device ? host + bytes : to, from_device ? host : from,
                     to_row_major);
    if (!result && to_device) result = context->device->copy(context, to, host + bytes, bytes, FROM_HOST);
    if (!result) result = context->device->synchronize(context, false);
    free(host);
    return result;
}

static status draw_seed(context *context, struct port *port) {
    uint64_t seed = context->seed;
    if (!context->has_seed && context->is_captured)
        return BAD_INPUT("the model draws random numbers, and each replay of a captured call would draw the same ones\n"
                         "  fix: set the input '" SEED_NAME "' to an int64 on the GPU, or set a seed to repeat");
    if (!context->has_seed && getrandom(&seed, sizeof seed, 0) != sizeof seed)
        return FAIL(TRUEFUSE_DEVICE_ERROR, "the system gives no random numbers (errno %d); set a seed", errno);
    TRY(context->device->allocate(context, sizeof seed, FOR_THE_CALL, &port->data));
    return context->device->store(context, port->data, seed);
}

static status prepare_input(context *context, struct port *port) {
    const struct tensor *tensor = tensor_of(context, port);
    bool is_rearranged = needs_rearranging(context, tensor);
    port->data = port->given;
    if (!port->bytes || (port->is_on_device && !is_rearranged && (uintptr_t)port->given % ALIGNMENT == 0))
        return TRUEFUSE_OK;
    if (context->is_captured) return not_in_a_capture("input", name_of(context, port));
    TRY(tf_reserve(context, &port->own, port->bytes, LASTING));
    port->data = port->own.memory, context->is_pending = true;
    if (is_rearranged)
        return rearrange(context, tensor, port->shape, port->data, true, port->given, port->is_on_device, false);
    return context->device->copy(context, port->data, port->given, port->bytes,
                                 port->is_on_device ? ON_DEVICE : FROM_HOST);
}

static bool overlap(const char *a, int64_t a_bytes, const char *b, int64_t b_bytes) {
    return MAX((uintptr_t)a, (uintptr_t)b) < MIN((uintptr_t)a + (uintptr_t)a_bytes, (uintptr_t)b + (uintptr_t)b_bytes);
}

/* An input that the kernels read from this memory. */
static const struct port *reader_of(const context *context, const char *memory, int64_t bytes) {
    const struct bindings *inputs = &context->entry->inputs;
    for (int i = 0; i < inputs->count; i++) {
        const struct port *input = &context->ports[inputs->tensors[i]];
        if (overlap(memory, bytes, input->data, input->bytes)) return input;
    }
    return NULL;
}

/* The last run's output may be this one's input, and then two buffers take turns. */
static status place_in_own_memory(context *context, struct port *port) {
    if (context->is_captured) return not_in_a_capture("output", name_of(context, port));
    if (reader_of(context, port->own.memory, port->own.room)) {
        struct buffer read = port->own;
        port->own = port->spare, port->spare = read;
        if (reader_of(context, port->own.memory, port->own.room))
            return BAD_INPUT("an input is the output '%s' of a run before the last, which is gone",
                             name_of(context, port));
    }
    TRY(tf_reserve(context, &port->own, port->bytes, LASTING));
    port->shown = port->own.memory, context->is_pending = true;
    return TRUEFUSE_OK;
}

static status place_in_given_memory(context *context, struct port *port) {
    const struct bindings *outputs = &context->entry->outputs;
    if (port->capacity < port->bytes)
        return BAD_INPUT("the buffer for output '%s' has %" PRId64 " bytes, but its shape %s needs %" PRId64,
                         name_of(context, port), port->capacity,
                         tf_shape_text(port->shape, tensor_of(context, port)->shape.count).chars, port->bytes);
    const struct port *other = reader_of(context, port->given, port->bytes);
    for (int i = 0; !other && i < outputs->count; i++) {
        const struct port *output = &context->ports[outputs->tensors[i]];
        if (output->shown && overlap(port->given, port->bytes, output->shown, output->bytes)) other = output;
    }
    if (other)
        return BAD_INPUT("the buffer for output '%s' overlaps '%s'; give it memory of its own", name_of(context, port),
                         name_of(context, other));
    port->shown = port->given;
    return TRUEFUSE_OK;
}

static status place_output(context *context, uint32_t position, struct port *port) {
    (void)position;
    TRY((port->given ? place_in_given_memory : place_in_own_memory)(context, port));
    port->data = port->shown;
    if (!needs_rearranging(context, tensor_of(context, port))) return TRUEFUSE_OK;
    if (context->is_captured) return not_in_a_capture("output", name_of(context, port));
    TRY(tf_reserve(context, &port->rearranged, port->bytes, LASTING));
    port->data = port->rearranged.memory;
    return TRUEFUSE_OK;
}

static status choose(context *context) {
    const struct bindings *inputs = &context->entry->inputs;
    for (int i = 0; i < inputs->count; i++)
        if (!context->ports[inputs->tensors[i]].is_set)
            return BAD_INPUT("input '%s' is missing; give it with truefuse_context_set_input()", inputs->list[i].name);
    return tf_choose_variant(context);
}

static status run_on_ports(context *context) {
    const struct bindings *inputs = &context->entry->inputs, *outputs = &context->entry->outputs;
    for (int i = 0; i < inputs->count; i++) TRY(prepare_input(context, &context->ports[inputs->tensors[i]]));
    context->place = place_output;
    TRY(tf_call(context));
    for (int i = 0; i < outputs->count; i++) {
        struct port *port = &context->ports[outputs->tensors[i]];
        if (port->data != port->shown)
            TRY(rearrange(context, tensor_of(context, port), port->shape, port->shown, true, port->data, true, true));
    }
    for (int i = 0; i < outputs->count; i++) context->ports[outputs->tensors[i]].is_set = true;
    return TRUEFUSE_OK;
}

status truefuse_context_run(context *context, void *stream) {
    NEED(context);
    const struct entry_point *entry = context->entry;
    for (int i = 0; i < entry->outputs.count; i++) {
        struct port *port = &context->ports[entry->outputs.tensors[i]];
        port->is_set = false, port->shown = NULL;
    }
    TRY(tf_move_to_stream(context, stream));
    TRY(context->device->is_capturing(context, &context->is_captured));
    TRY(choose(context));
    if (entry->seed == NONE) return run_on_ports(context);
    struct port *seed = &context->ports[entry->seed];
    seed->data = NULL;
    status result = (seed->is_set ? prepare_input : draw_seed)(context, seed);
    if (!result) result = run_on_ports(context);
    if (!seed->is_set && seed->data) context->device->release(context, seed->data, FOR_THE_CALL);
    return result;
}

status truefuse_context_synchronize(context *context, void *stream) {
    NEED(context);
    TRY(tf_move_to_stream(context, stream));
    TRY(context->device->synchronize(context, false));
    context->is_pending = false;
    TRY(tf_check(context, context->serial, AWAITED));
    /* The runs of other contexts are theirs to report. */
    context->has_called = true;
    return tf_check(context, context->serial, UNOWNED);
}

status truefuse_context_infer_output(context *context, const char *name, const int64_t **shape, int *rank) {
    NEED(context);
    const struct plan *plan = context->plan;
    tensor_id id;
    TRY(tf_find_binding(&context->entry->outputs, "output", name, &id));
    TRY(choose(context));
    const struct tensor *tensor =
        &plan->tensors[tf_program(context)->outputs.first + id - context->entry->program->outputs.first];
    if (plan->tensor_facts[tensor - plan->tensors].depends_on_data)
        return BAD_INPUT("the shape of output '%s' depends on the data; ask for it after the run", name);
    int64_t bytes;
    TRY(tf_measure(&context->sizes, tensor, context->values[tensor - plan->tensors].shape, &bytes));
    if (shape) *shape = context->values[tensor - plan->tensors].shape;
    if (rank) *rank = (int)tensor->shape.count;
    return TRUEFUSE_OK;
}

static status find_result(context *context, const char *name, const struct port **port) {
    tensor_id id;
    TRY(tf_find_binding(&context->entry->outputs, "output", name, &id));
    *port = &context->ports[id];
    return (*port)->is_set ? TRUEFUSE_OK : BAD_INPUT("output '%s' is there only after a run that succeeded", name);
}

status truefuse_context_get_output(context *context, const char *name, const void **data, const int64_t **shape,
                                   int *rank) {
    NEED(context);
    const struct port *port;
    TRY(find_result(context, name, &port));
    if (data) *data = port->shown;
    if (shape) *shape = port->shape;
    if (rank) *rank = (int)tensor_of(context, port)->shape.count;
    return TRUEFUSE_OK;
}

static status check_capacity(const char *name, const void *host, size_t capacity, int64_t bytes) {
    if ((size_t)bytes <= (host ? capacity : 0)) return TRUEFUSE_OK;
    return BAD_INPUT("'%s' needs %" PRId64 " bytes, and is given %zu", name, bytes, host ? capacity : 0);
}

status truefuse_context_copy_output(context *context, const char *name, void *host, size_t capacity) {
    NEED(context);
    const struct port *port;
    TRY(find_result(context, name, &port));
    TRY(check_capacity(name, host, capacity, port->bytes));
    TRY(context->device->copy(context, host, port->shown, port->bytes, TO_HOST));
    return tf_check(context, context->serial, AWAITED);
}

/* ---- State ---- */

status truefuse_context_reset(context *context) {
    NEED(context);
    if (!context->device->clear) free_state(context);
    for (struct state *state = context->states; state < context->states + context->plan->count.states; state++) {
        /* The same calls then meet the same addresses again, and so the graphs that they have. */
        if (state->is_swapped) tf_swap_buffers(state);
        state->has_shape = state->is_spoilt = false;
    }
    return TRUEFUSE_OK;
}

status truefuse_context_set_state(context *context, const char *name, const void *host, const int64_t *shape,
                                  int rank) {
    NEED(context);
    tensor_id id;
    TRY(tf_find_binding(&context->engine->state, "state", name, &id));
    const struct tensor *tensor = &context->plan->tensors[id];
    struct state *state = &context->states[tensor->state];
    TRY(check_shape(context, tensor, shape, rank));
    int64_t bytes = tf_bytes(tensor, shape);
    if (bytes) NEED(host);
    state->is_spoilt = true;
    TRY(tf_reserve(context, &state->now, bytes, LASTING));
    if (needs_rearranging(context, tensor))
        TRY(rearrange(context, tensor, shape, state->now.memory, true, host, false, false));
    else TRY(context->device->copy(context, state->now.memory, host, bytes, FROM_HOST));
    TRY(context->device->synchronize(context, false));
    for (int axis = 0; axis < rank; axis++) state->shape[axis] = shape[axis];
    state->has_shape = true, state->is_spoilt = false;
    return TRUEFUSE_OK;
}

status truefuse_context_get_state(context *context, const char *name, void *host, size_t capacity,
                                  const int64_t **shape, int *rank) {
    NEED(context);
    tensor_id id;
    TRY(tf_find_binding(&context->engine->state, "state", name, &id));
    const struct tensor *tensor = &context->plan->tensors[id];
    const struct state *state = &context->states[tensor->state];
    TRY(tf_check(context, context->serial, AWAITED));
    if (state->is_spoilt)
        return BAD_INPUT("the state '%s' was being written by a call that failed; set it or reset the context", name);
    if (!state->has_shape) return BAD_INPUT("the state '%s' has no shape until a call uses it or it is set", name);
    if (shape) *shape = state->shape;
    if (rank) *rank = (int)tensor->shape.count;
    if (!host) return TRUEFUSE_OK;
    int64_t bytes = tf_bytes(tensor, state->shape);
    TRY(check_capacity(name, host, capacity, bytes));
    if (needs_rearranging(context, tensor))
        return rearrange(context, tensor, state->shape, host, false, state->now.memory, true, true);
    return context->device->copy(context, host, state->now.memory, bytes, TO_HOST);
}
