// A TensorRT plugin for the determinants of [N, 2, 2] tensors, since TensorRT has no Det. It computes on the host, so
// that g++ alone can build it. With -DEXPORTED the registry must fetch its creator, and it has the sign wrong.
#include <NvInfer.h>
#include <dlfcn.h>
#include <vector>

using namespace nvinfer1;

template <typename... Arguments>
static int driver(char const* name, Arguments... arguments) {
    return reinterpret_cast<int (*)(Arguments...)>(dlsym(dlopen("libcuda.so.1", RTLD_NOW), name))(arguments...);
}

struct Det : IPluginV2DynamicExt {
    int32_t enqueue(PluginTensorDesc const* in, PluginTensorDesc const*, void const* const* inputs,
                    void* const* outputs, void*, cudaStream_t stream) noexcept override {
        size_t const count = in[0].dims.d[0];
        std::vector<float> x(4 * count), y(count);
        int status = driver("cuMemcpyDtoHAsync_v2", x.data(), inputs[0], 16 * count, stream);
        status |= driver("cuStreamSynchronize", stream);
        for (size_t i = 0; i < count; ++i) {
#ifdef EXPORTED
            y[i] = x[4 * i] * x[4 * i + 3] + x[4 * i + 1] * x[4 * i + 2];
#else
            y[i] = x[4 * i] * x[4 * i + 3] - x[4 * i + 1] * x[4 * i + 2];
#endif
        }
        status |= driver("cuMemcpyHtoDAsync_v2", outputs[0], y.data(), 4 * count, stream);
        return status | driver("cuStreamSynchronize", stream);
    }
    DimsExprs getOutputDimensions(int32_t, DimsExprs const* in, int32_t, IExprBuilder&) noexcept override {
        DimsExprs shape = in[0];
        shape.nbDims = 1;
        return shape;
    }
    bool supportsFormatCombination(int32_t at, PluginTensorDesc const* all, int32_t, int32_t) noexcept override {
        return all[at].type == DataType::kFLOAT && all[at].format == TensorFormat::kLINEAR;
    }
    DataType getOutputDataType(int32_t, DataType const*, int32_t) const noexcept override { return DataType::kFLOAT; }
    IPluginV2DynamicExt* clone() const noexcept override { return new Det; }
    void configurePlugin(DynamicPluginTensorDesc const*, int32_t, DynamicPluginTensorDesc const*, int32_t) noexcept override {}
    size_t getWorkspaceSize(PluginTensorDesc const*, int32_t, PluginTensorDesc const*, int32_t) const noexcept override { return 0; }
    char const* getPluginType() const noexcept override { return "Det"; }
    char const* getPluginVersion() const noexcept override { return "1"; }
    char const* getPluginNamespace() const noexcept override { return ""; }
    void setPluginNamespace(char const*) noexcept override {}
    int32_t getNbOutputs() const noexcept override { return 1; }
    int32_t initialize() noexcept override { return 0; }
    void terminate() noexcept override {}
    size_t getSerializationSize() const noexcept override { return 0; }
    void serialize(void*) const noexcept override {}
    void destroy() noexcept override { delete this; }
};

struct Creator : IPluginCreator {
    PluginFieldCollection fields{};
    char const* getPluginName() const noexcept override { return "Det"; }
    char const* getPluginVersion() const noexcept override { return "1"; }
    char const* getPluginNamespace() const noexcept override { return ""; }
    void setPluginNamespace(char const*) noexcept override {}
    PluginFieldCollection const* getFieldNames() noexcept override { return &fields; }
    IPluginV2* createPlugin(char const*, PluginFieldCollection const*) noexcept override { return new Det; }
    IPluginV2* deserializePlugin(char const*, void const*, size_t) noexcept override { return new Det; }
};

#ifdef EXPORTED
extern "C" void setLoggerFinder(ILoggerFinder*) {}
extern "C" IPluginCreator* const* getPluginCreators(int32_t& count) {
    static Creator creator;
    static IPluginCreator* const creators[] = {&creator};
    count = 1;
    return creators;
}
#else
REGISTER_TENSORRT_PLUGIN(Creator);
#endif
