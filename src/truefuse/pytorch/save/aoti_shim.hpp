// Runs an engine for the code that AOTInductor generates. aoti.py adds the function that this code calls.
#include <dlfcn.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <mutex>
#include <truefuse.hpp>

namespace {

using truefuse::detail::check;

// An input is the tensor or else the size at `position`. A size n is an empty tensor of shape (n, 0).
struct Input {
    bool is_size;
    int position;
    int32_t (*dtype)();
};

// The output that a result is.
struct Result {
    int position;
    int32_t (*dtype)();
};

using Tensor = std::unique_ptr<AtenTensorOpaque, AOTITorchError (*)(AtenTensorHandle)>;

void require(AOTITorchError error) {
    if (error) throw std::runtime_error("PyTorch failed to make or read a tensor for a truefuse engine");
}

template <typename T> T ask(AOTITorchError (*getter)(AtenTensorHandle, T *), AtenTensorHandle tensor) {
    T answer;
    require(getter(tensor, &answer));
    return answer;
}

// Where a call works: on the CPU, or on a stream of a GPU, which is PyTorch's current one while this lasts.
struct Place {
#ifdef USE_CUDA
    int32_t type = aoti_torch_device_type_cuda(), index;
    void *stream;
    CUDAStreamGuardHandle guard;

    Place(int32_t gpu, void *given) : index(gpu), stream(given) {
        require(aoti_torch_create_cuda_stream_guard(stream, index, &guard));
    }
    ~Place() { aoti_torch_delete_cuda_stream_guard(guard); }
#else
    int32_t type = aoti_torch_device_type_cpu(), index = 0;
    void *stream = nullptr;

    Place(int32_t, void *) {}
#endif
    Place(const Place &) = delete;

    bool holds(AtenTensorHandle tensor) const {
        if (ask(aoti_torch_get_device_type, tensor) != type) return false;
        return type == aoti_torch_device_type_cpu() || ask(aoti_torch_get_device_index, tensor) == index;
    }
};

truefuse::Shape strides_of(const truefuse_binding &binding, const int64_t *shape) {
    truefuse::Shape strides(binding.rank);
    int64_t stride = 1;
    for (int i = binding.rank; i--; stride *= std::max<int64_t>(shape[binding.order[i]], 1))
        strides[binding.order[i]] = stride;
    return strides;
}

Tensor empty(const truefuse_binding &binding, const int64_t *shape, int32_t dtype, const Place &place) {
    AtenTensorHandle made;
    require(aoti_torch_empty_strided(binding.rank, shape, strides_of(binding, shape).data(), dtype, place.type,
                                     place.index, &made));
    return {made, aoti_torch_delete_tensor_object};
}

size_t bytes_of(const truefuse_binding &binding, AtenTensorHandle tensor) {
    return static_cast<size_t>(ask(aoti_torch_get_numel, tensor)) * binding.item_size;
}

// A tensor that lies elsewhere, or is not dense in the engine's order, is copied into one of `kept`.
void set_input(truefuse_context *context, const truefuse_binding &binding, int32_t dtype, AtenTensorHandle tensor,
               const Place &place, std::vector<Tensor> &kept) {
    if (ask(aoti_torch_get_dtype, tensor) != dtype)
        throw std::runtime_error(std::string("input '") + binding.name + "' must be " + binding.dtype);
    const int64_t *shape = ask(aoti_torch_get_sizes, tensor), *strides = ask(aoti_torch_get_strides, tensor);
    int rank = static_cast<int>(ask(aoti_torch_get_dim, tensor));
    bool is_usable = true;
    if (rank == binding.rank) {
        truefuse::Shape wanted = strides_of(binding, shape);
        is_usable = place.holds(tensor);
        for (int axis = 0; axis < rank; axis++) is_usable &= shape[axis] == 1 || strides[axis] == wanted[axis];
    }
    if (!is_usable) require(aoti_torch_copy_(kept.emplace_back(empty(binding, shape, dtype, place)).get(), tensor, 0));
    void *data = ask(aoti_torch_get_data_ptr, is_usable ? tensor : kept.back().get());
    check(truefuse_context_set_input(context, binding.name, data, shape, rank));
}

class Package {
public:
    Package(AtenTensorHandle file, int gpu, std::vector<Input> inputs, std::vector<Result> results, bool has_checks)
        : engine_(load(file, gpu)), inputs_(std::move(inputs)), results_(std::move(results)), given_(engine_.inputs()),
          made_(engine_.outputs()), has_checks_(has_checks) {
        // Sleeping threads run this library's code, so it must stay loaded.
        Dl_info self;
        if (dladdr(reinterpret_cast<void *>(&require), &self))
            dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD | RTLD_NODELETE);
    }

    void run(const Place &place, const int64_t *sizes, const AtenTensorHandle *tensors,
             std::initializer_list<AtenTensorHandle *> returned) {
        truefuse::Context context = take_context();
        std::vector<Tensor> kept, results;
        for (size_t i = 0; i < inputs_.size(); i++) {
            if (inputs_[i].is_size) {
                int64_t shape[] = {sizes[inputs_[i].position], 0};
                check(truefuse_context_set_input(context.get(), given_[i].name, nullptr, shape, 2));
            } else {
                set_input(context.get(), given_[i], inputs_[i].dtype(), tensors[inputs_[i].position], place, kept);
            }
        }
        for (const Result &result : results_) results.push_back(offer_output(context.get(), result, place));
        context.run(place.stream);
        // A failed check is this call's to report, and a copy must end before the context serves another stream.
        bool waits = has_checks_;
        for (size_t i = 0; i < results.size(); i++)
            if (!results[i]) results[i] = copy_output(context.get(), results_[i], place), waits = true;
        if (waits) context.synchronize(place.stream);
        for (size_t i = 0; i < results.size(); i++) *returned.begin()[i] = results[i].release();
        std::lock_guard<std::mutex> guard(lock_);
        idle_.push_back(std::move(context));
    }

private:
    static truefuse::Engine load(AtenTensorHandle file, int gpu) {
        truefuse_options options = TRUEFUSE_DEFAULT_OPTIONS;
        options.device = gpu;
        void *data = ask(aoti_torch_get_data_ptr, file);
        return truefuse::Engine::from_memory(data, ask(aoti_torch_get_numel, file), options);
    }

    truefuse::Context take_context() {
        std::lock_guard<std::mutex> guard(lock_);
        if (idle_.empty()) idle_.emplace_back(engine_).use_engine_order();
        truefuse::Context context = std::move(idle_.back());
        idle_.pop_back();
        return context;
    }

    // Gives nothing if the shape depends on data, or if the run is going to refuse the inputs.
    Tensor offer_output(truefuse_context *context, const Result &result, const Place &place) const {
        const truefuse_binding &binding = made_[result.position];
        const int64_t *shape;
        check(truefuse_context_set_output(context, binding.name, nullptr, 0));
        if (truefuse_context_infer_output(context, binding.name, &shape, nullptr))
            return {nullptr, aoti_torch_delete_tensor_object};
        Tensor tensor = empty(binding, shape, result.dtype(), place);
        check(truefuse_context_set_output(context, binding.name, ask(aoti_torch_get_data_ptr, tensor.get()),
                                          bytes_of(binding, tensor.get())));
        return tensor;
    }

    Tensor copy_output(truefuse_context *context, const Result &result, const Place &place) const {
        const truefuse_binding &binding = made_[result.position];
        const int64_t *shape;
        const void *data;
        check(truefuse_context_get_output(context, binding.name, &data, &shape, nullptr));
        Tensor tensor = empty(binding, shape, result.dtype(), place);
        if (!bytes_of(binding, tensor.get())) return tensor;
        AtenTensorHandle own;
        require(aoti_torch_create_tensor_from_blob(const_cast<void *>(data), binding.rank, shape,
                                                   strides_of(binding, shape).data(), 0, result.dtype(), place.type,
                                                   place.index, &own));
        require(aoti_torch_copy_(tensor.get(), Tensor(own, aoti_torch_delete_tensor_object).get(), 0));
        return tensor;
    }

    truefuse::Engine engine_;
    std::vector<Input> inputs_;
    std::vector<Result> results_;
    std::vector<truefuse_binding> given_, made_;
    bool has_checks_;
    std::mutex lock_;
    std::vector<truefuse::Context> idle_;
};

} // namespace
