#include "offline/import/flops.h"

#include <algorithm>
#include <cmath>
#include <cstdio>

namespace gputrail::traces {
namespace {

const Json* element(const Json* list, size_t index) {
  if (list == nullptr) return nullptr;
  for (const Json& found : *list) {
    if (index-- == 0) return &found;
  }
  return nullptr;
}

struct InputsInFile : OperatorInputs {
  explicit InputsInFile(const Json& given) : args(given) {}

  std::vector<double> shape(size_t input) const override {
    std::vector<double> sizes;
    if (const Json* given = element(args.find("Input Dims"), input)) {
      for (const Json& size : *given)
        sizes.push_back(std::max<int64_t>(size.whole().value_or(0), 0));
    }
    return sizes;
  }

  std::string text(size_t input) const override {
    const Json* const given = element(args.find("Concrete Inputs"), input);
    return std::string(given ? given->raw : "");
  }

  const Json& args;
};

std::optional<double> of_product(const OperatorInputs& inputs, size_t first, size_t rank) {
  const std::vector<double> left = inputs.shape(first), right = inputs.shape(first + 1);
  if (left.size() != rank || right.size() != rank) return std::nullopt;
  double flops = 2 * right.back();
  for (const double size : left) flops *= size;
  return flops;
}

// The inputs are image, weight, bias, stride, padding and dilation. The last three are text.
std::optional<double> of_convolution(const OperatorInputs& inputs) {
  const std::vector<double> image = inputs.shape(0), weight = inputs.shape(1);
  if (image.size() != 4 || weight.size() != 4) return std::nullopt;
  int given[3][2];
  for (size_t i = 0; i < 3; ++i) {
    const int found =
        std::sscanf(inputs.text(3 + i).c_str(), "[%9d, %9d", &given[i][0], &given[i][1]);
    if (found < 1) return std::nullopt;
    if (found == 1) given[i][1] = given[i][0];
  }
  const auto& [stride, padding, dilation] = given;
  double flops = 2 * image[0] * weight[0] * weight[1] * weight[2] * weight[3];
  for (size_t axis = 0; axis < 2; ++axis) {
    const double reach = dilation[axis] * (weight[2 + axis] - 1) + 1;
    if (stride[axis] < 1) return std::nullopt;
    flops *= std::max(
        std::floor((image[2 + axis] + 2.0 * padding[axis] - reach) / stride[axis]) + 1, 0.0);
  }
  return flops;
}

}  // namespace

std::optional<double> flops_of(std::string_view name, const Json& args) {
  if (const Json* given = args.find("flops"); given != nullptr && given->whole() >= 0)
    return *given->whole();
  return flops_of(name, InputsInFile(args));
}

std::optional<double> flops_of(std::string_view name, const OperatorInputs& inputs) {
  if (name == "aten::mm") return of_product(inputs, 0, 2);
  if (name == "aten::addmm") return of_product(inputs, 1, 2);
  if (name == "aten::bmm") return of_product(inputs, 0, 3);
  if (name == "aten::baddbmm") return of_product(inputs, 1, 3);
  if (name == "aten::conv2d") return of_convolution(inputs);
  return std::nullopt;
}

}  // namespace gputrail::traces
