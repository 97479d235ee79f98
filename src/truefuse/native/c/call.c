/* One call of an entry point: its shapes choose a variant, and the state is read and replaced. */
#include "runtime.h"

/* ---- Shapes ---- */

status tf_wrong_shape(const struct plan *plan, const struct tensor *tensor, const int64_t *shape, uint32_t rank) {
    return BAD_INPUT("input '%s' has shape %s, but the engine takes %s", tf_string(plan, tensor->name),
                     tf_shape_text(shape, rank).chars, tf_string(plan, tensor->allowed));
}

/* NULL for state that has none yet. */
static const int64_t *given_shape(const context *context, uint32_t position) {
    tensor_id tensor = context->entry->program->inputs.first + position;
    uint32_t state = context->plan->tensors[tensor].state;
    if (state == NONE) return context->ports[tensor].shape;
    return context->states[state].has_shape ? context->states[state].shape : NULL;
}

/* For a symbol that was to come from state which has no shape: another input may have the same size. */
static void solve_otherwise(context *context, const struct program *program, const struct solution *solution) {
    const struct plan *plan = context->plan;
    const struct tensor *inputs = plan->tensors + program->inputs.first;
    const struct symbol *symbol = &plan->symbols[solution->symbol];
    size_id size = tf_list(plan, inputs[solution->position].shape)[solution->axis];
    tf_set_symbol(&context->sizes, solution->symbol,
                  tf_size(&context->sizes, symbol->most == NONE ? symbol->least : symbol->most));
    for (uint32_t i = 0; i < program->inputs.count; i++) {
        const int64_t *shape = given_shape(context, i);
        for (uint32_t axis = 0; shape && axis < inputs[i].shape.count; axis++)
            if (tf_list(plan, inputs[i].shape)[axis] == size) tf_solve(&context->sizes, solution, shape[axis]);
    }
}

static status refuse_size(context *context, const struct program *program, uint32_t position, uint32_t axis) {
    const struct plan *plan = context->plan;
    const struct tensor *inputs = plan->tensors + program->inputs.first, *tensor = &inputs[position];
    size_id at = tf_list(plan, tensor->shape)[axis];
    struct instruction size = plan->sizes[at];
    status result = tf_wrong_shape(plan, tensor, given_shape(context, position), tensor->shape.count);
    if (size.opcode == NUMBER) return result;
    if (size.opcode != SYMBOL)
        return BAD_INPUT("%s, and the other sizes make its axis %u %" PRId64, truefuse_last_error(), axis,
                         tf_size(&context->sizes, at));
    EACH(x, plan->solutions, program->solutions)
        if (x->symbol == size.a && x->position != position)
            return BAD_INPUT("%s, and input '%s' makes %s %" PRId64, truefuse_last_error(),
                             tf_string(plan, inputs[x->position].name), tf_string(plan, plan->symbols[size.a].name),
                             tf_size(&context->sizes, at));
    return result;
}

static status take_shapes(context *context, const struct program *program) {
    const struct plan *plan = context->plan;
    const struct tensor *inputs = plan->tensors + program->inputs.first;
    EACH(x, plan->solutions, program->solutions) {
        if (x->symbol == NONE) return BAD_INPUT("%s", tf_string(plan, x->failure));
        const int64_t *shape = given_shape(context, x->position);
        if (shape) tf_solve(&context->sizes, x, shape[x->axis]);
        else solve_otherwise(context, program, x);
        if (shape && !tf_in_range(&context->sizes, x->symbol, context->sizes.symbols[x->symbol]))
            return tf_wrong_shape(plan, &inputs[x->position], shape, inputs[x->position].shape.count);
    }
    for (uint32_t i = 0; i < program->inputs.count; i++) {
        const int64_t *shape = given_shape(context, i);
        struct value *value = &context->values[program->inputs.first + i];
        for (uint32_t axis = 0; shape && axis < inputs[i].shape.count; axis++)
            if (shape[axis] != tf_size(&context->sizes, tf_list(plan, inputs[i].shape)[axis]))
                return refuse_size(context, program, i, axis);
        TRY(tf_measure(&context->sizes, &inputs[i], value->shape, &value->bytes));
    }
    return TRUEFUSE_OK;
}

/* Refuses all that can be told before any kernel runs. */
static status try_variant(context *context) {
    const struct plan *plan = context->plan;
    const struct program *program = tf_program(context);
    TRY(take_shapes(context, program));
    EACH(step, plan->steps, program->steps) {
        if (step->kind == ASSUME) TRY(tf_assume(context, step));
        else if (step->kind != SEGMENT) return TRUEFUSE_OK;
    }
    for (uint32_t i = 0; i < program->outputs.count; i++) {
        struct value *output = &context->values[program->outputs.first + i];
        TRY(tf_measure(&context->sizes, &plan->tensors[program->outputs.first + i], output->shape, &output->bytes));
    }
    return TRUEFUSE_OK;
}

status tf_choose_variant(context *context) {
    const struct plan *plan = context->plan;
    if (context->entry->has_state)
        EACH(input, plan->tensors, context->entry->program->inputs)
            if (input->state != NONE && context->states[input->state].is_spoilt)
                return BAD_INPUT("the state '%s' was being written by a call that failed; set it or reset the context",
                                 tf_string(plan, input->name));
    status result = TRUEFUSE_OK;
    EACH(variant, plan->variants, context->entry->entry->variants) {
        context->variant = variant;
        if ((result = try_variant(context)) != TRUEFUSE_INVALID_INPUT) break;
    }
    return result;
}

/* ---- Memory that outlives a call ---- */

void tf_discard(context *context, struct buffer *buffer) {
    if (buffer->memory) context->device->release(context, buffer->memory, LASTING);
    *buffer = (struct buffer){0};
}

status tf_reserve(context *context, struct buffer *buffer, int64_t bytes, enum lifetime lifetime) {
    if (buffer->memory && buffer->room >= bytes) return TRUEFUSE_OK;
    int64_t room = MAX(bytes, buffer->room + buffer->room / 4);
    tf_discard(context, buffer);
    TRY(context->device->allocate(context, room, lifetime, &buffer->memory));
    buffer->room = room;
    return TRUEFUSE_OK;
}

/* The last stream may have been destroyed, so its work is awaited with all the rest. */
status tf_move_to_stream(context *context, void *stream) {
    if (stream && !context->plan->on_gpu) return BAD_INPUT("a CUDA stream was given, but the engine runs on the CPU");
    if (stream == context->stream) return TRUEFUSE_OK;
    bool is_capturing = false;
    context->stream = stream;
    if (!context->is_pending) return TRUEFUSE_OK;
    TRY(context->device->is_capturing(context, &is_capturing));
    if (!is_capturing) TRY(context->device->synchronize(context, true));
    context->is_pending = is_capturing;
    return TRUEFUSE_OK;
}

/* ---- State ---- */

void tf_swap_buffers(struct state *state) {
    struct buffer old = state->now;
    state->now = state->next, state->next = old, state->is_swapped = !state->is_swapped;
}

static status make_zeros(context *context, struct buffer *buffer, int64_t bytes) {
    if (context->device->clear && buffer->memory && buffer->room >= bytes)
        return context->device->clear(context, buffer->memory, bytes);
    tf_discard(context, buffer);
    return tf_reserve(context, buffer, bytes, LASTING_ZEROS);
}

static status read_state(context *context, const struct tensor *tensor, struct value *value) {
    struct state *state = &context->states[tensor->state];
    if (!state->has_shape) {
        if (context->is_captured)
            return BAD_INPUT("a captured call cannot make the state; run once before the capture");
        TRY(make_zeros(context, &state->now, value->bytes));
        memcpy(state->shape, value->shape, sizeof(int64_t) * tensor->shape.count);
        state->has_shape = true;
    }
    value->data = state->now.memory;
    return TRUEFUSE_OK;
}

/* Marks the state that the segment only copies, and then changes in a few places. */
static void find_updates_in_place(context *context, const struct step *segment) {
    const struct plan *plan = context->plan;
    const struct program *program = tf_program(context);
    EACH(launch, plan->launches, segment->launches) {
        if (!launch->only_copies) continue;
        const uint32_t *args = tf_list(plan, launch->args);
        uint32_t read = plan->tensors[tf_list(plan, segment->reads)[args[0] >> SPACE_BITS]].state;
        uint32_t result = plan->tensor_facts[segment->outputs.first + (args[1] >> SPACE_BITS)].result;
        if (read != NONE && read == plan->tensors[program->outputs.first + result].state)
            context->states[read].is_in_place = true;
    }
}

status tf_place_result(context *context, uint32_t position, struct value *value) {
    const struct tensor *tensor = &context->plan->tensors[tf_program(context)->outputs.first + position];
    struct port *port = &context->ports[context->entry->program->outputs.first + position];
    TRY(tf_measure(&context->sizes, tensor, port->shape, &port->bytes));
    if (port->bytes != value->bytes) return MALFORMED("an output is not the size of its result");
    struct state *state = tensor->state == NONE ? NULL : &context->states[tensor->state];
    if (!state) {
        TRY(context->place(context, position, port));
    } else if (state->is_in_place) {
        if (port->bytes > state->now.room) return MALFORMED("a copy is larger than its original");
        port->data = state->now.memory;
    } else if (context->is_captured) {
        return BAD_INPUT("this call cannot be captured in a CUDA graph: '%s' goes to another buffer in each call",
                         tf_string(context->plan, tensor->name));
    } else {
        TRY(tf_reserve(context, &state->next, port->bytes, LASTING));
        port->data = state->next.memory;
    }
    value->data = port->data;
    return TRUEFUSE_OK;
}

static void replace_state(context *context, status result) {
    const struct plan *plan = context->plan;
    EACH(output, plan->tensors, context->entry->program->outputs) {
        if (output->state == NONE) continue;
        struct state *state = &context->states[output->state];
        if (context->has_started) state->is_spoilt = result != TRUEFUSE_OK;
        if (!result) {
            if (!state->is_in_place) tf_swap_buffers(state);
            memcpy(state->shape, context->ports[output - plan->tensors].shape, sizeof(int64_t) * output->shape.count);
            state->has_shape = true;
        }
        state->is_in_place = false;
    }
}

/* ---- Calls ---- */

status tf_failed_check(const struct plan *plan, const struct variant *variant, int32_t word) {
    if (word < 1 || (uint32_t)word > variant->checks.count) return BAD_INPUT("a kernel's check failed");
    return BAD_INPUT("%s", tf_string(plan, tf_list(plan, variant->checks)[word - 1]));
}

status tf_check(context *context, uint64_t caller, enum checks checks) {
    status result = context->device->check(context, caller, checks);
    for (uint32_t i = 0; result && i < context->plan->count.states; i++)
        context->states[i].is_spoilt = context->states[i].has_shape;
    return result;
}

status tf_call(context *context) {
    const struct plan *plan = context->plan;
    const struct program *program = tf_program(context);
    const struct step *segment = tf_only_segment(context);
    bool has_state = context->entry->has_state;
    if (plan->on_gpu && context->variant->checks.count && tf_check(context, context->serial, FINISHED))
        return BAD_INPUT("an earlier call on this stream failed: %s", truefuse_last_error());
    if (context->is_captured && !segment)
        return BAD_INPUT(
            "this call cannot be captured in a CUDA graph\n  cause: the model has a branch, a loop or a size "
            "that depends on data\n  fix: call it outside");
    context->is_pending |= has_state;
    for (uint32_t i = 0; i < program->inputs.count; i++) {
        const struct tensor *tensor = &plan->tensors[program->inputs.first + i];
        struct value *value = &context->values[program->inputs.first + i];
        if (tensor->state != NONE) TRY(read_state(context, tensor, value));
        else value->data = context->ports[context->entry->program->inputs.first + i].data;
    }
    if (has_state && segment && tf_facts(plan, segment)->has_copies) find_updates_in_place(context, segment);
    context->has_started = false;
    atomic_store_explicit(&context->is_stopped, false, memory_order_relaxed);
    status result = tf_walk(context, program);
    if (has_state) replace_state(context, result);
    return result;
}
