/* Runs a tvm_mrcnn artifact from C or C++, without Python.
 *
 * No function throws or exits. One that fails returns NULL or -1, and tvm_mrcnn_last_error says why. */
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
  float x1, y1, x2, y2; /* in the image's pixels */
  float score;
  int64_t class_id;       /* the label that the source framework gives */
  const char* class_name; /* UTF-8 */
  /* A window inside the image, outside which the mask is empty. It has no area without masks. */
  int32_t mask_x, mask_y, mask_width, mask_height;
  const uint8_t* mask_bits; /* row by row; a row takes (mask_width + 7) / 8 bytes, lowest bit first */
  const float* keypoints;   /* x, y and score of each; NULL without a keypoint head */
  int32_t keypoint_count;
} tvm_mrcnn_detection;

/* As a threshold, a limit or the scale: the value that the artifact was compiled with. */
#define TVM_MRCNN_DEFAULT (-1)

enum { TVM_MRCNN_UINT8, TVM_MRCNN_UINT16, TVM_MRCNN_FLOAT32 };

/* Upright, with interleaved channels. */
typedef struct tvm_mrcnn_image {
  const void* pixels;
  int width, height, channels;
  size_t stride;  /* bytes from one row to the next; 0 if there is no gap */
  int pixel_type; /* the model's */
  int on_gpu;     /* `pixels` is in the memory of the model's GPU, and ready for work on its default stream */
} tvm_mrcnn_image;

/* Start from TVM_MRCNN_OPTIONS. Later releases may add fields at the end. */
typedef struct tvm_mrcnn_options {
  size_t size; /* of this structure */
  float score_threshold, nms_threshold, mask_threshold;
  int max_detections, max_proposals;
  int masks;              /* 0 skips the mask head */
  double scale;           /* resizes by this factor in place of the model's size rule */
  const int64_t* classes; /* the ids to look for; NULL for all */
  size_t class_count;
} tvm_mrcnn_options;

#define TVM_MRCNN_OPTIONS {sizeof(tvm_mrcnn_options), -1, -1, -1, -1, -1, 1, -1, NULL, 0}

/* Loads the artifact in a folder. With 0 threads, it takes the CPUs that this process may use.
 * `device` picks a GPU, and is 0 for a CPU artifact. */
TVM_MRCNN_API tvm_mrcnn_model* tvm_mrcnn_load(const char* folder, int threads, int device);

/* Of the images that the model takes: 3 for RGB. */
TVM_MRCNN_API int tvm_mrcnn_channels(const tvm_mrcnn_model* model);

/* Of the values that the model takes: TVM_MRCNN_UINT8, unless it was compiled with another pixel_type. */
TVM_MRCNN_API int tvm_mrcnn_pixel_type(const tvm_mrcnn_model* model);

/* The id of the first class with this UTF-8 name. */
TVM_MRCNN_API int64_t tvm_mrcnn_class_id(const tvm_mrcnn_model* model, const char* name);

/* Finds the objects in an upright image of interleaved 8-bit channels, whose rows start `stride` bytes apart
 * (0: width * channels). Several threads may call this on one model; their calls run one at a time. */
TVM_MRCNN_API tvm_mrcnn_result* tvm_mrcnn_run(tvm_mrcnn_model* model, const uint8_t* pixels, int width, int height,
                                              int channels, size_t stride, float score_threshold, int max_detections);

/* Finds the objects in `count` images, one or more, and returns 0. Each result is what its image gives alone, and is
 * the caller's to free. `options` may be NULL. After a failure all results are NULL. */
TVM_MRCNN_API int tvm_mrcnn_run_batch(tvm_mrcnn_model* model, const tvm_mrcnn_image* images, size_t count,
                                      const tvm_mrcnn_options* options, tvm_mrcnn_result** results);

TVM_MRCNN_API size_t tvm_mrcnn_count(const tvm_mrcnn_result* result);

/* Detection 0 is the best. */
TVM_MRCNN_API const tvm_mrcnn_detection* tvm_mrcnn_get(const tvm_mrcnn_result* result, size_t index);

/* 1 if the image's pixel (x, y) belongs to the object, else 0. */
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
