/* The loop of generation over an engine's entry points. generation/state.py describes the tensors that they take, and
   generation/native.py the list of numbers that has the model's defaults. */
#include <math.h>

#include "runtime.h"

enum { FREE = -1, FEW_CANDIDATES = 128, QUEUED_STEPS = 8 };
enum role { END = 1, SUPPRESSED = 2, SUPPRESSED_FIRST = 4 };
enum count { PROMPT_LENGTH, MIN_LENGTH, PAD_TOKEN, TOP_K, SEED, COUNTS };
enum rate { TEMPERATURE, TOP_P, MIN_P, REPETITION_PENALTY, RATES };

struct generation {
    context *context;
    truefuse_generation how;
    void *stream;
    int64_t rows, length, room, vocabulary, max_length, chunk, start_token, forced_first, forced_last;
    int64_t counts[COUNTS];
    float rates[RATES];
    uint8_t *roles, *mask, *finished;
    int64_t *tokens, *columns, *latest;
};

static int64_t next_number(const char **text) {
    char *end;
    *text += strspn(*text, ":[, ");
    int64_t number = strtoll(*text, &end, 10);
    *text = end;
    return number;
}

static float next_rate(const char **text, float given) {
    union {
        uint32_t bits;
        float rate;
    } own = {(uint32_t)next_number(text)};
    return given == TRUEFUSE_FROM_MODEL ? own.rate : given;
}

static int64_t next_count(const char **text, int64_t given) {
    int64_t own = next_number(text);
    return given == TRUEFUSE_FROM_MODEL ? own : given;
}

static void give_role(struct generation *job, int64_t token, enum role role) {
    if (token >= 0 && token < job->vocabulary) job->roles[token] |= (uint8_t)role;
}

static void next_roles(struct generation *job, const char **text, enum role role) {
    for (int64_t count = next_number(text); count > 0 && **text == ','; count--)
        give_role(job, next_number(text), role);
}

static status read_settings(struct generation *job) {
    static const char key[] = "\"generation_numbers\"";
    const char *text = strstr(truefuse_engine_metadata(job->context->engine), key);
    if (!text)
        return BAD_INPUT("the model's generation config has a setting that is not supported, such as num_beams; change "
                         "the generator's generation_config, and save it again");
    text += strlen(key);
    truefuse_generation *how = &job->how;
    job->max_length = next_number(&text), job->chunk = next_number(&text), job->start_token = next_number(&text);
    job->forced_first = next_number(&text), job->forced_last = next_number(&text);
    int64_t min_length = next_number(&text), min_new_tokens = next_count(&text, how->min_new_tokens);
    how->do_sample = (int)next_count(&text, how->do_sample);
    job->counts[PROMPT_LENGTH] = job->length, job->counts[SEED] = (int64_t)(how->seed & INT64_MAX);
    job->counts[MIN_LENGTH] = min_new_tokens < 0 ? min_length : job->length + MIN(min_new_tokens, how->max_new_tokens);
    job->counts[PAD_TOKEN] = next_number(&text), job->counts[TOP_K] = next_count(&text, how->top_k);
    const float given[RATES] = {how->temperature, how->top_p, how->min_p, how->repetition_penalty};
    for (int i = 0; i < RATES; i++) job->rates[i] = next_rate(&text, given[i]);
    next_roles(job, &text, how->end_tokens ? 0 : END), next_roles(job, &text, SUPPRESSED);
    next_roles(job, &text, SUPPRESSED_FIRST);
    for (int i = 0; how->end_tokens && i < how->end_token_count; i++) give_role(job, how->end_tokens[i], END);
    return *text == ']' && job->chunk > 0 ? TRUEFUSE_OK : MALFORMED("its settings for generation");
}

static bool is_factor(float x) { return x > 0 && isfinite(x); }
static bool is_share(float x) { return x >= 0 && x <= 1; }

static status check_settings(const struct generation *job, int64_t max_batch) {
    const float *rates = job->rates;
    if (job->rows < 1 || job->rows > max_batch)
        return BAD_INPUT("there are %" PRId64 " rows, and the engine has max_batch=%" PRId64, job->rows, max_batch);
    if (job->length < 1 || job->how.max_new_tokens < 1) return BAD_INPUT("length and max_new_tokens count from 1");
    if (job->length > job->max_length || job->how.max_new_tokens > job->max_length - job->length)
        return BAD_INPUT("a prompt of %" PRId64 " tokens and %" PRId64 " new ones are more than max_length=%" PRId64,
                         job->length, job->how.max_new_tokens, job->max_length);
    if (!is_factor(rates[REPETITION_PENALTY])) return BAD_INPUT("repetition_penalty must be above 0");
    if (job->how.do_sample && !is_factor(rates[TEMPERATURE])) return BAD_INPUT("temperature must be above 0");
    if (job->how.do_sample && !(is_share(rates[TOP_P]) && is_share(rates[MIN_P]) && job->counts[TOP_K] >= 0))
        return BAD_INPUT("top_p and min_p lie from 0 to 1, and top_k from 0 up");
    return TRUEFUSE_OK;
}

static status lay_out(struct generation *job, const int64_t *prompts, const uint8_t *mask) {
    if (!prompts && (job->length != 1 || job->start_token < 0))
        return BAD_INPUT("without prompts, the length must be 1 and the model must have a start token");
    NEW(job->tokens, job->rows * job->room);
    NEW(job->mask, job->rows * job->room);
    NEW(job->columns, job->length);
    NEW(job->finished, job->rows);
    NEW(job->latest, job->rows);
    for (int64_t column = 0; column < job->length; column++) job->columns[column] = column;
    for (int64_t row = 0; row < job->rows; row++) {
        int64_t *tokens = job->tokens + row * job->room, first = row * job->length;
        for (int64_t column = 0; column < job->room; column++) {
            tokens[column] = column == 1 ? job->forced_first : FREE;
            job->mask[row * job->room + column] = column >= job->length || !mask || mask[first + column];
        }
        if (job->forced_last >= 0) tokens[job->length + job->how.max_new_tokens - 1] = job->forced_last;
        for (int64_t column = 0; column < job->length; column++)
            if ((tokens[column] = prompts ? prompts[first + column] : job->start_token) < 0)
                return BAD_INPUT("a prompt has the token %" PRId64 ", and tokens count from 0", tokens[column]);
    }
    return TRUEFUSE_OK;
}

static status run(struct generation *job, const char *entry) {
    TRY(truefuse_context_select(job->context, entry));
    return truefuse_context_run(job->context, job->stream);
}

static status prefill(struct generation *job) {
    context *context = job->context;
    const struct entry_point *encoder;
    const int64_t rows[] = {job->rows, job->room}, counts = COUNTS, rates = RATES;
    TRY(truefuse_context_reset(context));
    if (!tf_find_entry(context->engine, "encode", &encoder)) TRY(run(job, "encode"));
    TRY(truefuse_context_select(context, "start"));
    TRY(truefuse_context_set_input(context, "prompt", job->tokens, rows, 2));
    TRY(truefuse_context_set_input(context, "prompt_mask", job->mask, rows, 2));
    TRY(truefuse_context_set_input(context, "token_roles", job->roles, &job->vocabulary, 1));
    TRY(truefuse_context_set_input(context, "given_counts", job->counts, &counts, 1));
    TRY(truefuse_context_set_input(context, "given_rates", job->rates, &rates, 1));
    TRY(truefuse_context_run(context, job->stream));
    TRY(truefuse_context_select(context, "prefill"));
    for (int64_t first = 0, count; first < job->length; first += count) {
        count = MIN(job->chunk, job->length - first);
        TRY(truefuse_context_set_input(context, "columns", job->columns + first, &count, 1));
        TRY(truefuse_context_run(context, job->stream));
    }
    return TRUEFUSE_OK;
}

static status read_tokens(struct generation *job) {
    size_t bytes = (size_t)(job->rows * job->room) * sizeof *job->tokens;
    return truefuse_context_get_state(job->context, "tokens", job->tokens, bytes, NULL, NULL);
}

static bool has_end_token(const struct generation *job) {
    for (int64_t token = 0; token < job->vocabulary; token++)
        if (job->roles[token] & END) return true;
    return false;
}

/* `done` gets the number of steps. A GPU may take a few after all rows have ended, as asking empties its queue. */
static status decode(struct generation *job, int64_t *done) {
    const truefuse_generation *how = &job->how;
    int64_t top_k = job->counts[TOP_K];
    bool has_few = top_k > 0 && top_k <= FEW_CANDIDATES / 2 && FEW_CANDIDATES < job->vocabulary;
    const char *sampler = !how->do_sample ? "greedy" : has_few ? "sample_few" : "sample";
    int every = how->on_tokens || truefuse_engine_device(job->context->engine) < 0 ? 1 : QUEUED_STEPS;
    int64_t quiet = has_end_token(job) ? job->counts[MIN_LENGTH] - job->length : how->max_new_tokens;
    for (*done = 0; *done < how->max_new_tokens;) {
        if (*done) TRY(run(job, "decode"));
        if (job->rates[REPETITION_PENALTY] != 1) TRY(run(job, "penalize"));
        TRY(run(job, sampler));
        if (++*done % every || (every > 1 && *done <= quiet)) continue;
        if (how->on_tokens) {
            TRY(read_tokens(job));
            for (int64_t row = 0; row < job->rows; row++)
                job->latest[row] = job->tokens[row * job->room + job->length + *done - 1];
            if (how->on_tokens(job->latest, how->user)) break;
        }
        TRY(truefuse_context_get_state(job->context, "finished", job->finished, (size_t)job->rows, NULL, NULL));
        if (!memchr(job->finished, 0, (size_t)job->rows)) break;
    }
    return read_tokens(job);
}

static bool is_end(const struct generation *job, int64_t token) {
    return token >= 0 && token < job->vocabulary && job->roles[token] & END;
}

static status generate(struct generation *job, const int64_t *prompts, const uint8_t *mask, int64_t *tokens,
                       int64_t *counts) {
    const truefuse_binding *inputs;
    int input_count;
    if (truefuse_engine_get_inputs(job->context->engine, "start", &inputs, &input_count) || input_count != 5 ||
        inputs[0].rank != 2 || inputs[0].min_shape[1] < 1 || inputs[2].rank != 1 || inputs[2].shape[0] < 1)
        return BAD_INPUT("this engine does not generate; build one with truefuse.generation.compile");
    job->vocabulary = inputs[2].shape[0];
    NEW(job->roles, job->vocabulary);
    TRY(read_settings(job));
    job->max_length = MIN(job->max_length, inputs[0].max_shape[1]);
    TRY(check_settings(job, inputs[0].max_shape[0]));
    int64_t done, most = job->how.max_new_tokens;
    job->room = tf_round_up(job->length + most, inputs[0].min_shape[1]);
    TRY(lay_out(job, prompts, mask));
    TRY(prefill(job));
    TRY(decode(job, &done));
    for (int64_t row = 0; row < job->rows; row++) {
        const int64_t *made = job->tokens + row * job->room + job->length;
        for (counts[row] = 1; counts[row] < done && !is_end(job, made[counts[row] - 1]);) counts[row]++;
        for (int64_t i = 0; i < most; i++) tokens[row * most + i] = i < counts[row] ? made[i] : job->counts[PAD_TOKEN];
    }
    return TRUEFUSE_OK;
}

status truefuse_context_generate(context *context, const truefuse_generation *how, const int64_t *prompts,
                                 const uint8_t *mask, int64_t rows, int64_t length, int64_t *tokens, int64_t *counts,
                                 void *stream) {
    if (!context || !how || !tokens || !counts) return BAD_INPUT("the context, the settings or a result is NULL");
    if (how->size != sizeof *how) return BAD_INPUT("the settings must start from TRUEFUSE_DEFAULT_GENERATION");
    struct generation job = {.context = context, .how = *how, .stream = stream, .rows = rows, .length = length};
    const struct entry_point *selected = context->entry, *entry;
    status result = generate(&job, prompts, mask, tokens, counts);
    /* Queued work may still read the memory below, and the context must not keep its addresses. */
    if (result && job.tokens) {
        struct text reason = {0};
        tf_append(&reason, "%s", truefuse_last_error());
        truefuse_context_synchronize(context, stream);
        tf_set_error("%s", reason.chars);
    }
    for (int i = 0; job.tokens && i < 2; i++)
        if (!tf_find_entry(context->engine, i ? "prefill" : "start", &entry))
            for (int j = 0; j < entry->inputs.count; j++) context->ports[entry->inputs.tensors[j]].is_set = false;
    context->entry = selected;
    free(job.roles), free(job.mask), free(job.finished), free(job.tokens), free(job.columns), free(job.latest);
    return result;
}
