/* Runs a tvm_mrcnn artifact from C or C++, without Python.
 *
 * No function throws or exits. One that fails returns NULL, and tvm_mrcnn_last_error says why. */
#ifndef TVM_MRCNN_H
#define TVM_MRCNN_H

#include <stddef.h>
#include <stdint.h>

#define TVM_MRCNN_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

typedef struct tvm_mrcnn_model tvm_mrcnn_model;
typedef struct tvm_mrcnn_result tvm_mrcnn_result;

/* Owned by its result. Later releases may add fields at the end. */
typedef struct tvm_mrcnn_detection {
  float x1, y1, x2, y2; /* in the picture's pixels */
  float score;
  int64_t class_id;       /* the label that the source framework gives */
  const char* class_name; /* UTF-8 */
  /* A window inside the picture, outside which the mask is empty. It has no area without a mask head. */
  int32_t mask_x, mask_y, mask_width, mask_height;
  const uint8_t* mask_bits; /* row by row; a row takes (mask_width + 7) / 8 bytes, lowest bit first */
} tvm_mrcnn_detection;

/* As score_threshold or max_detections: the value that the artifact was compiled with. */
#define TVM_MRCNN_DEFAULT (-1)

/* Loads the artifact in a folder. With 0 threads, it takes the CPUs that this process may use.
 * `device` picks a GPU, and is 0 for a CPU artifact. */
TVM_MRCNN_API tvm_mrcnn_model* tvm_mrcnn_load(const char* folder, int threads, int device);

/* Of the pictures that the model takes: 3 for RGB. */
TVM_MRCNN_API int tvm_mrcnn_channels(const tvm_mrcnn_model* model);

/* Finds the objects in an upright picture of interleaved 8-bit channels, whose rows start `stride` bytes apart
 * (0: width * channels). Several threads may call this on one model; their calls run one at a time. */
TVM_MRCNN_API tvm_mrcnn_result* tvm_mrcnn_run(tvm_mrcnn_model* model, const uint8_t* pixels, int width, int height,
                                              int channels, size_t stride, float score_threshold, int max_detections);

TVM_MRCNN_API size_t tvm_mrcnn_count(const tvm_mrcnn_result* result);

/* Detection 0 is the best. */
TVM_MRCNN_API const tvm_mrcnn_detection* tvm_mrcnn_get(const tvm_mrcnn_result* result, size_t index);

/* 1 if the picture's pixel (x, y) belongs to the object, else 0. */
static inline int tvm_mrcnn_mask_at(const tvm_mrcnn_detection* found, int x, int y) {
  int64_t column = (int64_t)x - found->mask_x, row = (int64_t)y - found->mask_y;
  if (column < 0 || row < 0 || column >= found->mask_width || row >= found->mask_height) return 0;
  return (found->mask_bits[row * ((found->mask_width + 7) / 8) + column / 8] >> (column % 8)) & 1;
}

/* Why this thread's last failed call failed. Valid until it fails again. */
TVM_MRCNN_API const char* tvm_mrcnn_last_error(void);

/* Both accept NULL. A result outlives its model. No call on a model may be under way when it is freed. */
TVM_MRCNN_API void tvm_mrcnn_free_result(tvm_mrcnn_result* result);
TVM_MRCNN_API void tvm_mrcnn_free(tvm_mrcnn_model* model);

#ifdef __cplusplus
}
#endif

#endif /* TVM_MRCNN_H */
