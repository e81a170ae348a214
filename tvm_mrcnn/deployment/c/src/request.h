// A call's image and options: checked, completed from the artifact's settings, and turned into its program's inputs.
#pragma once

#include <array>
#include <cmath>
#include <cstring>

#include "manifest.h"
#include "tvm_mrcnn.h"

namespace tvm_mrcnn {

constexpr DLDataType kUint8{kDLUInt, 8, 1}, kUint16{kDLUInt, 16, 1}, kFloat32{kDLFloat, 32, 1};

// A tensor of rows that start `stride` bytes apart or, without data, a shape.
struct Input {
  ffi::Shape shape;
  const void* data = nullptr;
  DLDataType dtype = kUint8;
  size_t rows = 1, row_bytes = 0, stride = 0;
  bool on_gpu = false;

  size_t bytes() const { return rows * row_bytes; }

  void CopyTo(char* packed) const {
    for (size_t row = 0; row < rows; ++row)
      std::memcpy(packed + row * row_bytes, static_cast<const char*>(data) + row * stride, row_bytes);
  }
};
using Inputs = std::vector<Input>;

class Request {
 public:
  Request(const Manifest& manifest, const tvm_mrcnn_options& given) : manifest_(manifest), scale_(given.scale) {
    const char* names[] = {"score", "nms", "mask"};
    const float asked[] = {given.score_threshold, given.nms_threshold, given.mask_threshold};
    for (size_t i = 0; i < thresholds_.size(); ++i) {
      thresholds_[i] = asked[i] == TVM_MRCNN_DEFAULT ? manifest.thresholds[i] : asked[i];
      if (!(thresholds_[i] >= 0 && thresholds_[i] <= 1))
        throw Failure("The ", names[i], " threshold must be from 0 to 1, not ", asked[i], ".");
    }
    proposals_ = given.max_proposals == TVM_MRCNN_DEFAULT ? manifest.proposals : given.max_proposals;
    if (const int64_t most = std::max(kMaxProposals, manifest.proposals); proposals_ < 1 || proposals_ > most)
      throw Failure("max_proposals must be from 1 to ", most, ", not ", proposals_, ".");
    detections_ = given.max_detections == TVM_MRCNN_DEFAULT ? manifest.max_detections : given.max_detections;
    if (detections_ < 1) throw Failure("max_detections must be at least 1, not ", detections_, ".");
    // The workspace grows with this limit, and no image has more detections than candidates.
    detections_ = std::min<int64_t>(detections_, proposals_ * manifest.class_names.size());
    if (scale_ != TVM_MRCNN_DEFAULT && !(scale_ > 0 && scale_ < 1e12))
      throw Failure("scale must be a positive number, not ", scale_, ".");
    masks = given.masks && manifest.has_masks;
    ChooseClasses(given);

    Require("limits", "masks", masks != manifest.has_masks);
    Require("classes", "classes", std::count(classes_.begin(), classes_.end(), 0));
    Require("thresholds", "nms_threshold", thresholds_[1] != manifest.thresholds[1]);
    Require("thresholds", "mask_threshold", thresholds_[2] != manifest.thresholds[2]);
    Require("limits", "max_proposals", proposals_ != manifest.proposals);
    Require("limits", "scale", scale_ != TVM_MRCNN_DEFAULT);
  }

  // They point into this request and into the image.
  Inputs For(const tvm_mrcnn_image& image) const {
    const Input pixels = Pixels(image);
    const auto [height, width] = Scaled(image);
    Inputs inputs;
    for (const std::string& name : manifest_.inputs) {
      if (name == "picture") {
        inputs.push_back(pixels);
      } else if (name == "thresholds" || name == "score_threshold") {
        const int64_t count = name == "thresholds" ? 3 : 1;
        inputs.push_back({{count}, thresholds_.data(), kFloat32, 1, count * sizeof(float)});
      } else if (name == "classes") {
        inputs.push_back({{int64_t(classes_.size())}, classes_.data(), kUint8, 1, classes_.size()});
      } else if (name == "limits") {
        inputs.push_back({{detections_, proposals_, int64_t{masks}, height, width}});
      } else {
        inputs.push_back({{detections_}});
      }
    }
    return inputs;
  }

  bool masks;

 private:
  static constexpr int64_t kMaxPixels = 300'000'000, kMaxScaledPixels = 1 << 26, kMaxProposals = 100'000;

  void ChooseClasses(const tvm_mrcnn_options& given) {
    if (given.class_count && !given.classes) throw Failure("class_count is not 0, and classes is NULL.");
    classes_.assign(manifest_.class_names.size(), !given.classes);
    const int64_t first = manifest_.first_class_id, last = first + classes_.size() - 1;
    for (size_t i = 0; i < given.class_count; ++i) {
      if (given.classes[i] < first || given.classes[i] > last)
        throw Failure("The model's classes are ", first, " to ", last, ", and there is no ", given.classes[i], ".");
      classes_[given.classes[i] - first] = 1;
    }
  }

  void Require(const char* input, const char* option, bool changed) const {
    if (changed && !std::count(manifest_.inputs.begin(), manifest_.inputs.end(), input))
      throw Failure("This artifact was compiled before a call could set ", option, ". Recompile the model.");
  }

  Input Pixels(const tvm_mrcnn_image& image) const {
    const int64_t height = image.height, width = image.width;
    if (!image.pixels) throw Failure("The image is NULL.");
    if (width < 1 || height < 1 || width * height > kMaxPixels)
      throw Failure("An image has from 1 to ", kMaxPixels, " pixels, not ", width, "x", height, ".");
    if (image.channels != manifest_.channels)
      throw Failure("The model takes ", manifest_.channels, " channels, not ", image.channels, ". Convert the image.");
    if (image.pixel_type != manifest_.pixel_type) {
      throw Failure("The model takes ", kPixelTypes[manifest_.pixel_type],
                    " values. Pass those to tvm_mrcnn_run_batch, with the pixel_type of tvm_mrcnn_pixel_type.");
    }
    if (image.on_gpu && manifest_.device != "cuda")
      throw Failure("The image is on a GPU, and this artifact was compiled for a CPU. Copy the image to the host.");
    const DLDataType dtype = std::array{kUint8, kUint16, kFloat32}[image.pixel_type];
    const size_t row = width * image.channels * (dtype.bits / 8), stride = image.stride ? image.stride : row;
    if (stride < row || stride > PTRDIFF_MAX / size_t(height))
      throw Failure("A stride of ", stride, " does not fit rows of ", row, " bytes. Give it in bytes, or as 0.");
    return {{height, width, int64_t{image.channels}}, image.pixels, dtype, size_t(height), row, stride, !!image.on_gpu};
  }

  // 0 by 0 leaves the size to the model's rule.
  std::pair<int64_t, int64_t> Scaled(const tvm_mrcnn_image& image) const {
    const double scale = scale_ > 0 ? scale_ : manifest_.scale;
    auto side = [scale](int pixels) {
      const volatile double exact = pixels * scale;  // rounded on its own, as in Python, and not fused with the sum
      return std::max(std::floor(exact + 0.5), 1.0);
    };
    const double height = side(image.height), width = side(image.width);
    if (manifest_.square && std::max(height, width) > manifest_.square) {
      throw Failure("At scale ", scale, " the model would see ", width, "x", height,
                    " pixels, and it reads a square of ", manifest_.square, ". Lower the scale.");
    }
    if (height * width > kMaxScaledPixels) {
      throw Failure("At scale ", scale, " the model would see ", width, "x", height,
                    " pixels at once, and the limit is ", kMaxScaledPixels, ". Lower the scale.");
    }
    return scale_ > 0 ? std::pair<int64_t, int64_t>(height, width) : std::pair<int64_t, int64_t>();
  }

  const Manifest& manifest_;
  const double scale_;
  std::array<float, 3> thresholds_;
  std::vector<uint8_t> classes_;
  int64_t detections_, proposals_;
};

}  // namespace tvm_mrcnn
