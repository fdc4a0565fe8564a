// Embeds a sentence with MiniLM: embed MODEL TOKEN...
// It is an ordinary ONNX Runtime program. See docs/c.md for how to link it with graphc.
#include <onnxruntime_cxx_api.h>

#include <cstdio>
#include <string>
#include <vector>

int main(int argc, char** argv) {
  if (argc < 3) return std::fputs("usage: embed MODEL TOKEN...\n", stderr), 2;
  std::vector<int64_t> ids;
  for (int i = 2; i < argc; ++i) ids.push_back(std::stoll(argv[i]));
  std::vector<int64_t> mask(ids.size(), 1), types(ids.size(), 0);

  Ort::Env env;
  Ort::Session session(env, argv[1], Ort::SessionOptions());
  auto cpu = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
  const int64_t shape[] = {1, int64_t(ids.size())};
  std::vector<Ort::Value> inputs;
  for (auto* row : {&ids, &mask, &types})
    inputs.push_back(Ort::Value::CreateTensor(cpu, row->data(), row->size(), shape, 2));
  const char* names[] = {"input_ids", "attention_mask", "token_type_ids"};
  const char* wanted[] = {"last_hidden_state"};
  auto outputs = session.Run(Ort::RunOptions(), names, inputs.data(), 3, wanted, 1);

  // The sentence's vector is the mean of its tokens'.
  const float* states = outputs[0].GetTensorData<float>();
  const size_t width = outputs[0].GetTensorTypeAndShapeInfo().GetShape()[2];
  for (size_t column = 0; column < width; ++column) {
    float sum = 0;
    for (size_t token = 0; token < ids.size(); ++token) sum += states[token * width + column];
    std::printf("%.9g\n", sum / ids.size());
  }
}
