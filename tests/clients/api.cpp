// Tests the C API through ONNX Runtime's own headers. It runs in a folder with the models that
// test_c_api.py writes, under AddressSanitizer, which also reports each object that is not freed.
#include <dirent.h>
#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <future>
#include <iterator>
#include <string>
#include <thread>
#include <vector>

#define CHECK(...) \
  if (!(__VA_ARGS__)) std::fprintf(stderr, "line %d: %s\n", __LINE__, #__VA_ARGS__), std::exit(1)
#define FAILS(code, words, ...) CHECK(fails(code, words, [&] { __VA_ARGS__; }))

using Floats = std::vector<float>;
using Shape = std::vector<int64_t>;
using Texts = std::vector<std::string>;

template <class Call>
bool fails(OrtErrorCode code, const char* words, Call call) {
  try {
    call();
  } catch (const Ort::Exception& error) {
    if (error.GetOrtErrorCode() == code && std::strstr(error.what(), words)) return true;
    std::fprintf(stderr, "error %d: %s\n", error.GetOrtErrorCode(), error.what());
  }
  return false;
}

Ort::MemoryInfo cpu() { return Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault); }

Ort::Value over(Floats& elements, const Shape& shape) {
  return Ort::Value::CreateTensor(cpu(), elements.data(), elements.size(), shape.data(), shape.size());
}

Floats floats(const Ort::Value& value) {
  const float* first = value.GetTensorData<float>();
  return Floats(first, first + value.GetTensorTypeAndShapeInfo().GetElementCount());
}

// square.onnx has `y = x @ [[1, 2], [3, 4]] + bias`, and `turned = transpose(x)`.
const char* const X[] = {"x", "bias"};
const char* const BOTH[] = {"turned", "y"};

Floats y_of(Ort::Session& session, const Ort::Value& x) {
  return floats(session.Run(Ort::RunOptions(nullptr), X, &x, 1, BOTH + 1, 1)[0]);
}

void every_slot_of_every_version_can_be_called() {
  const OrtApiBase* base = OrtGetApiBase();
  for (uint32_t version = 17; version <= 31; ++version) CHECK(base->GetApi(version));
  CHECK(!base->GetApi(32) && !std::strcmp(base->GetVersionString(), "1.31.0"));
  auto slots = reinterpret_cast<void* const*>(base->GetApi(31));
  CHECK(std::count(slots, slots + 428, nullptr) == 0);

  const OrtApi& api = Ort::GetApi();
  CHECK(!api.GetTrainingApi(1) && !api.GetModelEditorApi() && !api.GetInteropApi());
  api.ReleaseCustomOpDomain(nullptr), api.ReleaseValue(nullptr);
#define LACKS(name, ...) FAILS(ORT_NOT_IMPLEMENTED, #name, Ort::ThrowOnError(api.name(__VA_ARGS__)))
  LACKS(AddInitializer, nullptr, nullptr, nullptr);
  LACKS(RunOptionsAddActiveLoraAdapter, nullptr, nullptr);
  LACKS(EpAssignedNode_GetOperatorType, nullptr, nullptr);
  FAILS(ORT_INVALID_ARGUMENT, "null", Ort::ThrowOnError(api.SessionGetInputCount(nullptr, nullptr)));
  CHECK(Ort::GetAvailableProviders() == Texts{"CPUExecutionProvider"});
}

void ports_and_metadata_are_the_files(Ort::Env& env) {
  Ort::SessionOptions options;
  Ort::Session session(env, "square.onnx", options);
  CHECK(session.GetInputNames() == Texts{"x"} && session.GetOutputNames() == Texts{"y", "turned"});
  Ort::AllocatorWithDefaultOptions heap;
  CHECK(!std::strcmp(session.GetOverridableInitializerNameAllocated(0, heap).get(), "bias"));
  auto type = session.GetInputTypeInfo(0);
  auto tensor = type.GetTensorTypeAndShapeInfo();
  CHECK(type.GetONNXType() == ONNX_TYPE_TENSOR && tensor.GetShape() == Shape{-1, 2});
  CHECK(tensor.GetElementType() == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT);
  CHECK(std::string(tensor.GetSymbolicDimensions()[0]) == "n");
  FAILS(ORT_INVALID_ARGUMENT, "no port 2", session.GetOutputTypeInfo(2));
  options.AddFreeDimensionOverrideByName("n", 5);
  auto fixed = Ort::Session(env, "square.onnx", options.Clone()).GetOutputTypeInfo(1);
  CHECK(fixed.GetTensorTypeAndShapeInfo().GetShape() == Shape{2, 5});

  auto metadata = session.GetModelMetadata();
  CHECK(metadata.GetVersion() == 7 && metadata.GetGraphNameAllocated(heap).get() == Texts{"square"}[0]);
  auto keys = metadata.GetCustomMetadataMapKeysAllocated(heap);
  CHECK(keys.size() == 1 && !metadata.LookupCustomMetadataMapAllocated("absent", heap));
  CHECK(!std::strcmp(metadata.LookupCustomMetadataMapAllocated(keys[0].get(), heap).get(), "a, b"));
}

void a_model_comes_from_a_path_or_from_memory(Ort::Env& env) {
  Ort::SessionOptions options;
  FAILS(ORT_NO_SUCHFILE, "absent.onnx", Ort::Session(env, "absent.onnx", options));
  FAILS(ORT_INVALID_GRAPH, "not an ONNX model", Ort::Session(env, "text", 4, options));
  std::ifstream file("apart/square.onnx", std::ios::binary);
  std::string bytes(std::istreambuf_iterator<char>(file), {});
  FAILS(ORT_INVALID_ARGUMENT, "no folder", Ort::Session(env, bytes.data(), bytes.size(), options));
  options.AddConfigEntry("session.model_external_initializers_file_folder_path", "apart");
  Ort::Session session(env, bytes.data(), bytes.size(), options);
  bytes.assign(bytes.size(), 0);
  Floats x = {1, 1};
  CHECK(y_of(session, over(x, {1, 2})) == Floats{4, 6});
  options.SetLoadCancellationFlag(true);
  FAILS(ORT_MODEL_LOAD_CANCELED, "cancelled", Ort::Session(env, "square.onnx", options));
}

void entries_are_graphcs_options_and_warnings_reach_the_log() {
  std::string log;
  auto logger = [](void* log, OrtLoggingLevel, const char*, const char*, const char*, const char* text) {
    *static_cast<std::string*>(log) += text;
  };
  Ort::Env env(ORT_LOGGING_LEVEL_WARNING, "test", logger, &log);
  Ort::SessionOptions options;
  FAILS(ORT_INVALID_ARGUMENT, "full or bf16", options.AddConfigEntry("graphc.precision", "f8"));
  FAILS(ORT_NOT_IMPLEMENTED, "results", options.AddConfigEntry("session.set_denormal_as_zero", "1"));
  options.AddConfigEntry("session.intra_op.allow_spinning", "0").AddConfigEntry("graphc.precision", "bf16");
  options.AddConfigEntry("graphc.isa", "reference").AddConfigEntry("graphc.heuristic", "trees.json");
  CHECK(options.GetConfigEntry("graphc.precision") == "bf16" && !options.HasConfigEntry("graphc.seed"));
  Ort::Session session(env, "square.onnx", options);
  CHECK(log.find("trees.json") != log.npos);
  options.AddConfigEntry("graphc.open_dims", "n, absent");
  FAILS(ORT_INVALID_ARGUMENT, "absent", Ort::Session(env, "square.onnx", options));
}

struct CountingAllocator : OrtAllocator {
  int live = 0;
  CountingAllocator() : OrtAllocator{} {
    version = ORT_API_VERSION;
    Alloc = [](OrtAllocator* it, size_t size) {
      return ++static_cast<CountingAllocator*>(it)->live, std::malloc(size);
    };
    Free = [](OrtAllocator* it, void* address) {
      --static_cast<CountingAllocator*>(it)->live, std::free(address);
    };
  }
};

void tensors_lie_wherever_the_caller_likes(Ort::Env& env) {
  Ort::Session session(env, "square.onnx", Ort::SessionOptions());
  const int64_t shape[] = {1, 2}, empty[] = {0, 2}, huge[] = {1L << 40, 1L << 40};
  CountingAllocator counting;
  Ort::Allocator own(session, cpu());
  for (OrtAllocator* heap : {static_cast<OrtAllocator*>(&counting), static_cast<OrtAllocator*>(own)}) {
    auto x = Ort::Value::CreateTensor<float>(heap, shape, 2);
    x.At<float>({0, 0}) = 0, x.At<float>({0, 1}) = 1;
    CHECK(y_of(session, x) == Floats{3, 4} && counting.live == (heap == &counting));
    FAILS(ORT_INVALID_ARGUMENT, "no index", x.At<float>({0, 2}));
    FAILS(ORT_FAIL, "too large", Ort::Value::CreateTensor<float>(heap, huge, 2));
  }

  Floats x = {1, 0};
  std::vector<char> odd(9);
  std::memcpy(&odd[1], x.data(), 8);
  auto type = ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
  CHECK(y_of(session, Ort::Value::CreateTensor(cpu(), &odd[1], 8, shape, 2, type)) == Floats{1, 2});
  CHECK(y_of(session, Ort::Value::CreateTensor(cpu(), nullptr, 0, empty, 2, type)).empty());
  FAILS(ORT_INVALID_ARGUMENT, "takes 16 bytes, not 8", over(x, {2, 2}));
  FAILS(ORT_INVALID_ARGUMENT, "no shape", over(x, {-1, 2}));
  FAILS(ORT_INVALID_ARGUMENT, "must have", y_of(session, over(x, {2, 1})));
  type = ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING;
  FAILS(ORT_NOT_IMPLEMENTED, "element type 8", Ort::Value::CreateTensor(own, shape, 2, type));
}

void outputs_may_be_given_and_may_be_inputs(Ort::Env& env) {
  Ort::Session session(env, "square.onnx", Ort::SessionOptions());
  Ort::RunOptions run;
  Floats x = {1, 2, 3, 4}, bias = {100}, small = {0, 0};
  Ort::Value inputs[] = {over(x, {2, 2}), over(bias, {1})};
  Ort::Value outputs[] = {over(x, {2, 2}), over(small, {1, 2})};
  FAILS(ORT_INVALID_ARGUMENT, "buffer is f32[1, 2]", session.Run(run, X, inputs, 2, BOTH, outputs, 2));
  FAILS(ORT_INVALID_ARGUMENT, "no output \"x\"", session.Run(run, X, inputs, 2, X, 1));
  CHECK(x == Floats{1, 2, 3, 4});
  outputs[1] = Ort::Value(nullptr);
  session.Run(run, X, inputs, 2, BOTH, outputs, 2);
  CHECK(x == Floats{1, 3, 2, 4} && floats(outputs[1]) == Floats{107, 110, 115, 122});
}

void a_binding_keeps_its_values(Ort::Env& env) {
  Ort::Session session(env, "square.onnx", Ort::SessionOptions());
  Ort::IoBinding binding(session);
  Floats x = {1, 0, 0, 1};
  binding.BindInput("x", over(x, {2, 2}));
  FAILS(ORT_INVALID_ARGUMENT, "no output", session.Run(Ort::RunOptions(), binding));
  binding.BindOutput("turned", cpu());
  binding.BindOutput("y", over(x, {2, 2}));
  FAILS(ORT_INVALID_ARGUMENT, "until", binding.GetOutputValues());
  session.Run(Ort::RunOptions(), binding);
  auto first = binding.GetOutputValues();
  session.Run(Ort::RunOptions(), binding);
  CHECK(binding.GetOutputNames() == Texts{"turned", "y"} && x == Floats{7, 10, 15, 22});
  CHECK(floats(binding.GetOutputValues()[0]) == Floats{1, 3, 2, 4});
  binding.ClearBoundOutputs();
  CHECK(floats(first[0]) == Floats{1, 0, 0, 1} && binding.GetOutputValues().empty());
}

void a_run_on_another_thread_can_be_stopped(Ort::Env& env) {
  // counting.onnx adds 1 to 0, `x` times.
  Ort::Session session(env, "counting.onnx", Ort::SessionOptions());
  Ort::RunOptions run;
  Floats trips = {1e18};
  Ort::Value x = over(trips, {}), y(nullptr);
  auto start = [&](std::promise<OrtErrorCode>& promise) {
    auto done = [](void* promise, OrtValue**, size_t, OrtStatus* status) {
      auto code = status ? Ort::Status(status).GetErrorCode() : ORT_OK;
      static_cast<std::promise<OrtErrorCode>*>(promise)->set_value(code);
    };
    auto future = promise.get_future();
    session.RunAsync(run, X, &x, 1, BOTH + 1, &y, 1, done, &promise);
    return future;
  };
  static std::promise<OrtErrorCode> endless, brief;
  auto future = start(endless);
  CHECK(future.wait_for(std::chrono::milliseconds(300)) == std::future_status::timeout);
  run.SetTerminate();
  CHECK(future.get() == ORT_FAIL && !y);
  run.UnsetTerminate();
  trips[0] = 3;
  CHECK(start(brief).get() == ORT_OK && floats(y) == Floats{3});
}

int workers() {
  int count = 0;
  DIR* tasks = opendir("/proc/self/task");
  while (dirent* task = readdir(tasks)) {
    std::string name;
    std::ifstream(std::string("/proc/self/task/") + task->d_name + "/comm") >> name;
    count += name.rfind("graphc-", 0) == 0;
  }
  return closedir(tasks), count;
}

bool comes_to(int count) {
  for (int tries = 0; tries < 1000 && workers() != count; ++tries)
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  return workers() == count;
}

void threads_share_a_session_whose_workers_end_with_it() {
  Ort::ThreadingOptions threading;
  Ort::Env env(threading.SetGlobalIntraOpNumThreads(3), ORT_LOGGING_LEVEL_WARNING, "test");
  {
    Ort::SessionOptions options;
    options.DisablePerSessionThreads();
    Ort::Session session(env, "square.onnx", options);
    auto call = [&](int64_t rows) {
      Floats x(2 * rows, 1);
      CHECK(y_of(session, over(x, {rows, 2})).back() == 6);
    };
    call(1 << 18);
    CHECK(comes_to(2));
    std::thread other(call, 1 << 17);
    call(5);
    other.join();
  }
  CHECK(comes_to(0));
}

int main() {
  every_slot_of_every_version_can_be_called();
  entries_are_graphcs_options_and_warnings_reach_the_log();
  threads_share_a_session_whose_workers_end_with_it();
  Ort::Env env;
  ports_and_metadata_are_the_files(env);
  a_model_comes_from_a_path_or_from_memory(env);
  tensors_lie_wherever_the_caller_likes(env);
  outputs_may_be_given_and_may_be_inputs(env);
  a_binding_keeps_its_values(env);
  a_run_on_another_thread_can_be_stopped(env);
  std::puts("passed");
}
