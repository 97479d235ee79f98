/* A libcuda.so.1 with one sm_90 card, whose memory is the host's. It is written against cuda.h.

   Work runs as late as the driver's rules allow, and in the least expected order, so that a missing dependency gives a
   wrong result. A module is the text "name signature", a zero, a size and a CPU's library; a kernel's signature has a
   letter for each parameter: p for a pointer, i for a number, m for a TMA descriptor. Calls that break a rule abort. */
#include <cuda.h>
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

using std::string, std::to_string, std::vector;

#define API extern "C" CUresult
#define LOCKED std::lock_guard<std::recursive_mutex> guard(world.lock)
#define IN_CONTEXT \
    LOCKED;        \
    if (!depth) return CUDA_ERROR_INVALID_CONTEXT
#define RULE(holds) \
    if (!(holds)) fprintf(stderr, "mock driver: broken rule: %s\n", #holds), abort()

struct Work {
    std::function<void()> run;
    vector<std::shared_ptr<Work>> after;
    CUevent records = nullptr;
    string text;
    bool done = false;
};
using Node = std::shared_ptr<Work>;

struct CUgraph_st {
    vector<Node> nodes;
    uint64_t id;
};
struct CUgraphExec_st {
    CUgraph_st graph;
    vector<Work *> originals;
};
struct CUevent_st {
    Node work;
    CUgraph capture = nullptr;
};
struct CUstream_st {
    Node last;
    CUgraph capture = nullptr;
    Node before_capture;
    uint64_t id;
};
struct CUmod_st {
    string name, signature;
    void *library = nullptr, *function = nullptr;
    int shared_limit = 0;
};
struct Region {
    size_t size;
    char kind;
};

static struct World {
    std::recursive_mutex lock;
    std::map<uintptr_t, Region> memory;
    CUstream_st legacy{};
    vector<CUstream> streams{&legacy};
    string log;
    uint64_t serial = 0, device_bytes = 0, live = 0, capacity = 1 << 30;
    bool copies_early = false;
} &world = *new World;

static thread_local int depth;
static thread_local CUstreamCaptureMode mode;

static void note(const string &line) {
    if (world.log.size() < 1 << 22) world.log += line + "\n";
}

static const std::pair<const uintptr_t, Region> *region_of(uintptr_t address) {
    auto found = world.memory.upper_bound(address);
    return found != world.memory.begin() && address <= (--found)->first + found->second.size ? &*found : nullptr;
}

static bool holds(uintptr_t address, size_t bytes) {
    auto region = region_of(address);
    return region && address + bytes <= region->first + region->second.size;
}

/* The same for two runs that allocate alike. Status words are all called one thing. */
static string name_of(uintptr_t address) {
    auto region = region_of(address);
    if (!region) return "?";
    if (region->second.kind == 'h') return "pinned";
    return region->second.kind + to_string(region->second.size) + "+" + to_string(address - region->first);
}

static CUstream stream_of(CUstream handle) {
    static thread_local CUstream own;
    if (handle == CU_STREAM_PER_THREAD && !own) cuStreamCreate(&own, 0);
    return handle == CU_STREAM_PER_THREAD ? own : !handle || handle == CU_STREAM_LEGACY ? &world.legacy : handle;
}

static void finish(const Node &work) {
    for (vector<Node> pending{work}; work && !pending.empty();) {
        Node next = pending.back();
        while (!next->after.empty() && next->after.back()->done) next->after.pop_back();
        if (!next->after.empty()) {
            pending.push_back(next->after.back());
            continue;
        }
        if (!next->done && next->run) next->run();
        next->done = true, next->run = nullptr;
        pending.pop_back();
    }
}

static void finish_all() {
    for (auto stream = world.streams.rbegin(); stream != world.streams.rend(); ++stream)
        finish((*stream)->capture ? (*stream)->before_capture : (*stream)->last);
}

static Node queue(CUstream handle, std::function<void()> run, vector<Node> after = {}) {
    CUstream stream = stream_of(handle);
    if (stream->last) after.insert(after.begin(), stream->last);
    stream->last = std::make_shared<Work>(Work{run, after});
    if (stream->capture) stream->capture->nodes.push_back(stream->last);
    return stream->last;
}

static bool is_forbidden_by_a_capture() {
    auto is_capturing = [](CUstream stream) { return stream->capture; };
    return mode != CU_STREAM_CAPTURE_MODE_RELAXED &&
           std::any_of(world.streams.begin(), world.streams.end(), is_capturing);
}

/* ---- For the tests ---- */

extern "C" const char *mock_take_log() {
    LOCKED;
    static string taken;
    taken.clear();
    taken.swap(world.log);
    return taken.c_str();
}
extern "C" uint64_t mock_device_bytes() { return world.device_bytes; }
extern "C" uint64_t mock_live_objects() { return world.live; }
extern "C" void mock_leave_free(int bytes) { world.capacity = world.device_bytes + bytes; }
extern "C" void mock_copy_early(int early) { world.copies_early = early; }

/* ---- Devices ---- */

API cuInit(unsigned) { return CUDA_SUCCESS; }
API cuDriverGetVersion(int *version) { return *version = 13000, CUDA_SUCCESS; }
API cuGetErrorName(CUresult error, const char **name) {
    return *name = error == CUDA_ERROR_OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : "CUDA_ERROR_OTHER", CUDA_SUCCESS;
}
API cuDeviceGetCount(int *count) { return *count = 1, CUDA_SUCCESS; }
API cuDeviceGet(CUdevice *device, int index) { return *device = index, CUDA_SUCCESS; }
API cuDeviceGetName(char *name, int size, CUdevice) { return strncpy(name, "Mock", size), CUDA_SUCCESS; }
API cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice) {
    return *value = which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? 9 : 0, CUDA_SUCCESS;
}
API cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice) { return *context = (CUcontext)&world, CUDA_SUCCESS; }
API cuCtxGetCurrent(CUcontext *context) { return *context = depth ? (CUcontext)&world : nullptr, CUDA_SUCCESS; }
API cuCtxPushCurrent(CUcontext) { return depth++, CUDA_SUCCESS; }
API cuCtxPopCurrent(CUcontext *) {
    RULE(depth);
    return depth--, CUDA_SUCCESS;
}
API cuCtxSynchronize() {
    IN_CONTEXT;
    return note("wait for all"), finish_all(), CUDA_SUCCESS;
}
API cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *other) { return std::swap(mode, *other), CUDA_SUCCESS; }

/* ---- Memory ---- */

static CUresult allocate(void *result, size_t size, char kind) {
    RULE(size);
    void *memory;
    if ((kind != 'h' && world.device_bytes + size > world.capacity) || posix_memalign(&memory, 256, size + 1))
        return CUDA_ERROR_OUT_OF_MEMORY;
    world.memory[(uintptr_t)memory] = {size, kind}, world.live++, world.device_bytes += kind == 'h' ? 0 : size;
    *(void **)result = memset(memory, 0xff, size);
    return CUDA_SUCCESS;
}

static void release(uintptr_t address) {
    RULE(world.memory.count(address));
    Region region = world.memory[address];
    world.memory.erase(address), world.live--, world.device_bytes -= region.kind == 'h' ? 0 : region.size;
    free((void *)address);
}

API cuMemAlloc(CUdeviceptr *memory, size_t size) {
    IN_CONTEXT;
    RULE(!is_forbidden_by_a_capture());
    return note("allocate " + to_string(size)), allocate(memory, size, 'd');
}
API cuMemFree(CUdeviceptr memory) {
    IN_CONTEXT;
    RULE(!is_forbidden_by_a_capture());
    return finish_all(), release(memory), CUDA_SUCCESS;
}
API cuMemHostAlloc(void **memory, size_t size, unsigned) {
    IN_CONTEXT;
    return allocate(memory, size, 'h');
}
API cuMemGetInfo(size_t *free, size_t *total) {
    return *free = (*total = world.capacity) - world.device_bytes, CUDA_SUCCESS;
}
API cuMemHostRegister(void *, size_t, unsigned) { return CUDA_SUCCESS; }
API cuMemHostUnregister(void *) { return CUDA_SUCCESS; }
API cuMemHostGetDevicePointer(CUdeviceptr *address, void *host, unsigned) {
    return *address = (CUdeviceptr)host, CUDA_SUCCESS;
}
API cuMemFreeHost(void *memory) { return cuMemFree((CUdeviceptr)memory); }
API cuMemPoolCreate(CUmemoryPool *pool, const CUmemPoolProps *wanted) {
    RULE(wanted->allocType == CU_MEM_ALLOCATION_TYPE_PINNED && wanted->location.type == CU_MEM_LOCATION_TYPE_DEVICE);
    return *pool = (CUmemoryPool)&world, CUDA_SUCCESS;
}
API cuMemPoolSetAttribute(CUmemoryPool, CUmemPool_attribute, void *) { return CUDA_SUCCESS; }
API cuMemAllocFromPoolAsync(CUdeviceptr *memory, size_t size, CUmemoryPool, CUstream) {
    IN_CONTEXT;
    return allocate(memory, size, 'p');
}
API cuMemFreeAsync(CUdeviceptr memory, CUstream stream) {
    IN_CONTEXT;
    if (!stream_of(stream)->capture) queue(stream, [=] { release(memory); });
    return CUDA_SUCCESS;
}

API cuPointerGetAttribute(void *value, CUpointer_attribute which, CUdeviceptr address) {
    LOCKED;
    auto region = region_of(address);
    if (!region) return CUDA_ERROR_INVALID_VALUE;
    int type = region->second.kind == 'h' ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
    return *(int *)value = which == CU_POINTER_ATTRIBUTE_MEMORY_TYPE ? type : 0, CUDA_SUCCESS;
}

/* Pageable memory is staged at once, and pinned memory is read when the copy runs. */
API cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t size, CUstream stream) {
    IN_CONTEXT;
    bool is_pinned = holds((uintptr_t)from, size);
    RULE(is_pinned || !stream_of(stream)->capture);
    string staged((const char *)from, is_pinned ? 0 : size);
    note("upload " + to_string(size));
    Node copy = queue(stream, [=] {
        RULE(holds(to, size));
        memcpy((void *)to, is_pinned ? from : staged.data(), size);
    });
    if (is_pinned && world.copies_early && !stream_of(stream)->capture) finish(copy);
    return CUDA_SUCCESS;
}

API cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t size, CUstream stream) {
    IN_CONTEXT;
    note("download " + to_string(size));
    return queue(stream,
                 [=] {
                     RULE(holds(from, size));
                     memcpy(to, (void *)from, size);
                 }),
           CUDA_SUCCESS;
}

API cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    IN_CONTEXT;
    note("copy " + to_string(size));
    return queue(stream,
                 [=] {
                     RULE(holds(to, size) && holds(from, size));
                     memcpy((void *)to, (void *)from, size);
                 }),
           CUDA_SUCCESS;
}

template <typename Word> static CUresult fill(CUdeviceptr to, Word value, size_t count, CUstream stream) {
    IN_CONTEXT;
    note("fill " + to_string(count * sizeof value));
    return queue(stream,
                 [=] {
                     RULE(holds(to, count * sizeof value));
                     std::fill_n((Word *)to, count, value);
                 }),
           CUDA_SUCCESS;
}

API cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t count, CUstream stream) {
    return fill(to, value, count, stream);
}
API cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream stream) {
    return fill(to, value, count, stream);
}

/* ---- Streams and events ---- */

API cuStreamCreate(CUstream *stream, unsigned) {
    LOCKED;
    return world.streams.push_back(*stream = new CUstream_st{}), (*stream)->id = ++world.serial, CUDA_SUCCESS;
}
API cuStreamDestroy(CUstream) { return CUDA_SUCCESS; }
API cuStreamGetId(CUstream stream, unsigned long long *id) {
    IN_CONTEXT;
    return *id = stream_of(stream)->id, CUDA_SUCCESS;
}
API cuStreamSynchronize(CUstream stream) {
    IN_CONTEXT;
    RULE(!stream_of(stream)->capture);
    return note("wait"), finish(stream_of(stream)->last), CUDA_SUCCESS;
}
API cuStreamGetCaptureInfo_v3(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *,
                              const CUgraphNode **, const CUgraphEdgeData **, size_t *) {
    IN_CONTEXT;
    CUgraph capture = stream_of(stream)->capture;
    if (capture && id) *id = capture->id;
    return *status = capture ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE, CUDA_SUCCESS;
}
API cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    return cuStreamGetCaptureInfo_v3(stream, status, 0, 0, 0, 0, 0);
}

static void join_capture(CUstream stream, CUgraph capture) {
    stream->capture = capture, stream->before_capture = std::move(stream->last);
}

API cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
    LOCKED;
    return world.live++, join_capture(stream, new CUgraph_st{{}, ++world.serial}), CUDA_SUCCESS;
}
API cuStreamEndCapture(CUstream origin, CUgraph *graph) {
    LOCKED;
    *graph = origin->capture;
    for (CUstream stream : world.streams)
        if (stream->capture == *graph) stream->capture = nullptr, stream->last = std::move(stream->before_capture);
    return CUDA_SUCCESS;
}

API cuEventCreate(CUevent *event, unsigned) {
    IN_CONTEXT;
    return world.live++, *event = new CUevent_st, CUDA_SUCCESS;
}
API cuEventDestroy(CUevent event) {
    LOCKED;
    return world.live--, delete event, CUDA_SUCCESS;
}
API cuEventRecord(CUevent event, CUstream stream) {
    IN_CONTEXT;
    return *event = {stream_of(stream)->last, stream_of(stream)->capture}, CUDA_SUCCESS;
}
API cuEventSynchronize(CUevent event) {
    LOCKED;
    RULE(!event->capture);
    return note("wait for event"), finish(event->work), CUDA_SUCCESS;
}
API cuEventElapsedTime_v2(float *milliseconds, CUevent, CUevent) { return *milliseconds = 16, CUDA_SUCCESS; }
API cuStreamWaitEvent(CUstream handle, CUevent event, unsigned) {
    IN_CONTEXT;
    CUstream stream = stream_of(handle);
    if (event->capture && !stream->capture) join_capture(stream, event->capture);
    RULE(event->capture == stream->capture);
    if (event->work) queue(stream, nullptr, {event->work});
    return CUDA_SUCCESS;
}

/* ---- Kernels ---- */

API cuModuleLoadData(CUmodule *made, const void *image) {
    IN_CONTEXT;
    string head((const char *)image);
    if (head.find(' ') == string::npos) return CUDA_ERROR_INVALID_IMAGE;
    CUmodule module = *made = new CUmod_st{head.substr(0, head.find(' ')), head.substr(head.find(' ') + 1)};
    const char *rest = (const char *)image + head.size() + 1;
    uint64_t size;
    memcpy(&size, rest, sizeof size), world.live++;
    if (!size) return CUDA_SUCCESS;
    static std::map<string, void *> &libraries = *new std::map<string, void *>;
    void *&library = libraries[string(rest + sizeof size, size)];
    if (!library) {
        int file = memfd_create("kernel", 0);
        RULE(write(file, rest + sizeof size, size) == (ssize_t)size);
        dlopen("libm.so.6", RTLD_NOW | RTLD_GLOBAL);
        library = dlopen(("/proc/self/fd/" + to_string(file)).c_str(), RTLD_NOW);
    }
    RULE(library && (module->function = dlsym(library, module->name.c_str())));
    return CUDA_SUCCESS;
}
API cuModuleUnload(CUmodule module) {
    IN_CONTEXT;
    return finish_all(), world.live--, delete module, CUDA_SUCCESS;
}
API cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    return *function = (CUfunction)module, module->name == name ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}
API cuFuncSetAttribute(CUfunction function, CUfunction_attribute which, int value) {
    RULE(which == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
    return ((CUmodule)function)->shared_limit = value, CUDA_SUCCESS;
}

/* A descriptor holds a digest of all that it was given, and the bit that real drivers set wrongly. */
API cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                           const cuuint64_t *shape, const cuuint64_t *strides, const cuuint32_t *box,
                           const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                           CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
    IN_CONTEXT;
    string all = name_of((uintptr_t)address);
    for (int each : {(int)type, (int)interleave, (int)swizzle, (int)promotion, (int)fill}) all += " " + to_string(each);
    for (unsigned i = 0; i < rank; i++)
        for (uint64_t each :
             {(uint64_t)shape[i], i ? (uint64_t)strides[i - 1] : 0, (uint64_t)box[i], (uint64_t)steps[i]})
            all += " " + to_string(each);
    uint64_t words[16] = {std::hash<string>()(all), 1 << 21};
    return memcpy(map, words, sizeof words), CUDA_SUCCESS;
}

static Work kernel_work(const CUDA_KERNEL_NODE_PARAMS &node) {
    CUmod_st module = *(CUmodule)node.func;
    RULE(node.gridDimX && node.gridDimY && node.gridDimZ && (int)node.sharedMemBytes <= module.shared_limit);
    RULE(!node.extra && !node.kern && !node.ctx);
    vector<char *> pointers;
    vector<int64_t> numbers;
    string text = module.name;
    for (unsigned each : {node.gridDimX, node.gridDimY, node.gridDimZ, node.blockDimX, node.blockDimY, node.blockDimZ,
                          node.sharedMemBytes})
        text += " " + to_string(each);
    for (size_t i = 0; i < module.signature.size(); i++) {
        int64_t *word = (int64_t *)node.kernelParams[i];
        char kind = module.signature[i];
        if (kind == 'p') pointers.push_back((char *)*word);
        if (kind == 'i') numbers.push_back(*word);
        text += " " + (kind == 'p'   ? name_of(*word)
                       : kind == 'm' ? "map" + to_string(*word) + ":" + to_string(word[1])
                                     : to_string(*word));
    }
    auto run = [=, pieces = node.gridDimX] {
        for (char *pointer : pointers) RULE(region_of((uintptr_t)pointer) && (uintptr_t)pointer % 16 == 0);
        if (!module.function) return;
        int64_t held = -1;
        char *scratch = (char *)aligned_alloc(64, numbers[0] / 64 * 64 + 64);
        using Kernel = void(char *const *, const int64_t *, int64_t, int64_t, char *, int64_t *);
        ((Kernel *)module.function)(pointers.data(), numbers.data() + 2, 0, pieces, scratch, &held);
        free(scratch);
    };
    return {run, {}, nullptr, text};
}

API cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction function, void **parameters, void **extra) {
    IN_CONTEXT;
    Work work = kernel_work({function, c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX, c->blockDimY, c->blockDimZ,
                             c->sharedMemBytes, parameters, extra});
    for (unsigned i = 0; i < c->numAttrs; i++)
        RULE(c->attrs[i].id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION &&
             c->attrs[i].value.programmaticStreamSerializationAllowed == 1);
    note("launch " + work.text + (c->numAttrs ? " dependent" : ""));
    return queue(c->hStream, work.run), CUDA_SUCCESS;
}

/* ---- Graphs ---- */

static size_t position_of(CUgraph graph, const void *node) {
    auto found =
        std::find_if(graph->nodes.begin(), graph->nodes.end(), [=](const Node &each) { return each.get() == node; });
    RULE(found != graph->nodes.end());
    return found - graph->nodes.begin();
}

static vector<Node> clone(CUgraph graph) {
    vector<Node> copies;
    std::map<Work *, Node> copy_of;
    for (const Node &node : graph->nodes) copies.push_back(copy_of[node.get()] = std::make_shared<Work>(*node));
    for (Node &copy : copies)
        for (Node &earlier : copy->after) earlier = copy_of.at(earlier.get());
    return copies;
}

API cuGraphCreate(CUgraph *graph, unsigned) {
    LOCKED;
    return world.live++, *graph = new CUgraph_st, CUDA_SUCCESS;
}
API cuGraphDestroy(CUgraph graph) {
    LOCKED;
    return world.live--, delete graph, CUDA_SUCCESS;
}
API cuGraphAddKernelNode(CUgraphNode *node, CUgraph graph, const CUgraphNode *, size_t count,
                         const CUDA_KERNEL_NODE_PARAMS *given) {
    IN_CONTEXT;
    RULE(!count);
    graph->nodes.push_back(std::make_shared<Work>(kernel_work(*given)));
    return note("node " + graph->nodes.back()->text), *node = (CUgraphNode)graph->nodes.back().get(), CUDA_SUCCESS;
}
API cuGraphAddEventRecordNode(CUgraphNode *, CUgraph graph, const CUgraphNode *after, size_t count, CUevent event) {
    LOCKED;
    Node node = std::make_shared<Work>(Work{nullptr, {}, event});
    string text = "event after";
    for (size_t i = 0; i < count; i++)
        text += " " + to_string(position_of(graph, after[i])),
            node->after.push_back(graph->nodes[position_of(graph, after[i])]);
    return note(text), graph->nodes.push_back(node), CUDA_SUCCESS;
}
API cuGraphAddDependencies_v2(CUgraph graph, const CUgraphNode *from, const CUgraphNode *to,
                              const CUgraphEdgeData *edges, size_t count) {
    LOCKED;
    for (size_t i = 0; i < count; i++) {
        size_t earlier = position_of(graph, from[i]), later = position_of(graph, to[i]);
        auto &after = graph->nodes[later]->after;
        RULE(!std::count(after.begin(), after.end(), graph->nodes[earlier]));
        after.push_back(graph->nodes[earlier]);
        note("edge " + to_string(earlier) + " " + to_string(later) + " " + to_string(edges[i].type) +
             to_string(edges[i].from_port) + to_string(edges[i].to_port));
    }
    return CUDA_SUCCESS;
}
API cuGraphInstantiate(CUgraphExec *made, CUgraph graph, unsigned long long) {
    IN_CONTEXT;
    *made = new CUgraphExec_st{{clone(graph)}};
    for (const Node &node : graph->nodes) (*made)->originals.push_back(node.get());
    return world.live++, note("instantiate"), CUDA_SUCCESS;
}
API cuGraphExecDestroy(CUgraphExec executable) {
    LOCKED;
    return world.live--, delete executable, CUDA_SUCCESS;
}
API cuGraphExecKernelNodeSetParams(CUgraphExec executable, CUgraphNode node, const CUDA_KERNEL_NODE_PARAMS *given) {
    IN_CONTEXT;
    size_t position = std::find(executable->originals.begin(), executable->originals.end(), (Work *)node) -
                      executable->originals.begin();
    Work work = kernel_work(*given);
    executable->graph.nodes.at(position)->run = work.run;
    return note("patch " + to_string(position) + " " + work.text), CUDA_SUCCESS;
}
API cuGraphLaunch(CUgraphExec executable, CUstream handle) {
    IN_CONTEXT;
    CUstream stream = stream_of(handle);
    RULE(!stream->capture);
    vector<Node> nodes = clone(&executable->graph);
    for (Node &node : nodes) {
        if (stream->last) node->after.push_back(stream->last);
        if (node->records) *node->records = {node};
    }
    return note("replay"), queue(stream, nullptr, nodes), CUDA_SUCCESS;
}

/* ---- Other versions' names ---- */

#undef cuEventElapsedTime
API cuEventElapsedTime(float *milliseconds, CUevent start, CUevent end) {
    return cuEventElapsedTime_v2(milliseconds, start, end);
}

API cuGetProcAddress(const char *name, void **function, int, cuuint64_t, CUdriverProcAddressQueryResult *found) {
    void *self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    *function = nullptr;
    for (const char *suffix : {"_v3", "_v2", "WithFlags", ""})
        if (!*function) *function = dlsym(self, (string(name) + suffix).c_str());
    if (found) *found = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS;
}
