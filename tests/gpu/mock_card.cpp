// A second torch device, in host memory. It computes as the CPU does, and refuses to mix devices as CUDA does.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <cstring>
#include <set>

namespace {

constexpr auto kCard = c10::DeviceType::PrivateUse1;
thread_local bool may_wait = true;
std::set<c10::GeneratorImpl*> own_generators;

void wait_for_the_host() { TORCH_CHECK(may_wait, "called a synchronizing operation"); }

struct Allocator final : c10::Allocator {
    c10::DataPtr allocate(size_t bytes) override {
        void* data = c10::alloc_cpu(bytes);
        if (bytes) std::memset(data, 0xff, bytes);  // NaN, wherever something is read before it is written
        return {data, data, c10::free_cpu, c10::Device(kCard, 0)};
    }
    void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }
} allocator;
REGISTER_ALLOCATOR(kCard, &allocator)

struct Guard final : c10::impl::NoOpDeviceGuardImpl<kCard> {
    c10::Device getDevice() const override { return {kCard, 0}; }
    c10::Stream getStream(c10::Device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, {kCard, 0}); }
    c10::Stream exchangeStream(c10::Stream stream) const noexcept override { return stream; }
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard)

struct Hooks final : at::PrivateUse1HooksInterface {
    bool isBuilt() const override { return true; }
    bool isAvailable() const override { return true; }
    bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
    at::Generator getNewGenerator(c10::DeviceIndex) const override {
        auto generator = at::detail::createCPUGenerator();
        own_generators.insert(at::Generator(generator).unsafeReleaseGeneratorImpl());
        return generator;
    }
} hooks;
const bool has_hooks = (at::RegisterPrivateUse1HooksInterface(&hooks), true);

at::Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> type, std::optional<at::Layout>,
                 std::optional<at::Device>, std::optional<bool>, std::optional<at::MemoryFormat> format) {
    return at::detail::empty_generic(size, &allocator, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                     c10::dtype_or_default(type), format);
}

at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, std::optional<at::ScalarType> type,
                         std::optional<at::Layout>, std::optional<at::Device>, std::optional<bool>) {
    return at::detail::empty_strided_generic(
        size, stride, &allocator, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1), c10::dtype_or_default(type));
}

at::Tensor on_host(const at::Tensor& tensor) {
    return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), at::TensorOptions(tensor.dtype()));
}

at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool) {
    if (from.device() != to.device()) wait_for_the_host();
    on_host(to).copy_(on_host(from));
    return to;
}

at::Tensor copy_from_and_resize(const at::Tensor& from, const at::Tensor& to) {
    if (from.sizes() != to.sizes()) {
        auto resized = empty(from.sizes(), to.scalar_type(), {}, {}, {}, {});
        to.unsafeGetTensorImpl()->set_storage_keep_dtype(resized.storage());
        to.unsafeGetTensorImpl()->set_sizes_and_strides(resized.sizes(), resized.strides(), 0);
    }
    return copy_from(from, to, false);
}

// These bring a number or a size back to the host.
bool waits(const std::string& name, c10::ArrayRef<c10::IValue> arguments) {
    static const std::set<std::string> always = {"aten::_local_scalar_dense", "aten::nonzero",  "aten::bincount",
                                                 "aten::masked_select",       "aten::_unique2", "aten::equal"};
    if (name.starts_with("aten::index") && arguments[1].isOptionalTensorList())
        for (const std::optional<at::Tensor> index : arguments[1].toOptionalTensorList())
            if (index && index->defined() && (index->is_cpu() || index->scalar_type() == at::kBool)) return true;
    return always.contains(name);
}

void compute(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
    const auto& name = op.schema().name();
    const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
    const auto check = [&](const at::Tensor& tensor) {
        TORCH_CHECK(!tensor.defined() || !tensor.is_cpu() || tensor.dim() == 0, name, " mixes devices");
    };
    for (const auto& each : arguments) {
        if (each.isTensor()) check(each.toTensor());
        if (each.isTensorList())
            for (const at::Tensor tensor : each.toTensorList()) check(tensor);
        if (each.isGenerator())
            TORCH_CHECK(own_generators.contains(each.toGenerator().unsafeGetGeneratorImpl()), name,
                        " got the host's generator");
    }
    if (waits(name, arguments)) wait_for_the_host();
    const bool before = std::exchange(may_wait, true);
    at::native::cpu_fallback(op, stack);
    may_wait = before;
}

// A view only describes memory, so the CPU's kernel serves.
void view(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

}  // namespace

TORCH_LIBRARY(mock_card, library) {
    library.def("on_host", on_host);
    library.def("allow_waiting", [](bool allowed) { may_wait = allowed; });
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<compute>()); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
    library.impl("empty.memory_format", empty);
    library.impl("empty_strided", empty_strided);
    library.impl("_copy_from", copy_from);
    library.impl("_copy_from_and_resize", copy_from_and_resize);
    library.impl("_has_compatible_shallow_copy_type", [](const at::Tensor&, const at::Tensor&) { return true; });
    for (const char* name : {"convolution", "convolution_backward"})
        library.impl(name, torch::CppFunction::makeFromBoxedFunction<compute>());
    for (const char* name : {"as_strided", "view", "_reshape_alias", "unfold", "resize_", "set_.source_Storage",
                             "set_.source_Storage_storage_offset", "set_.source_Tensor"})
        library.impl(name, torch::CppFunction::makeFromBoxedFunction<view>());
}
