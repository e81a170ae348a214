/* detect ARTIFACT IMAGE.ppm [MASKS.pgm]
 *
 * Prints a line per detection. The image is a binary PPM, or a PGM for a model of one channel.
 * MASKS.pgm gets one image per detection, one after the other. */
#include <stdio.h>
#include <stdlib.h>

#include "tvm_mrcnn.h"

static int read_number(FILE* file) {
  int number = 0, length = 0;
  while (fscanf(file, " #%n%*[^\n]", &length) != EOF && length) length = 0; /* comments */
  return fscanf(file, "%9d", &number) == 1 ? number : 0;
}

static uint8_t* read_image(const char* path, int* width, int* height, int* channels) {
  FILE* file = fopen(path, "rb");
  if (!file) return NULL;
  int kind = fgetc(file) == 'P' ? fgetc(file) : 0;
  *channels = kind == '6' ? 3 : kind == '5';
  *width = read_number(file);
  *height = read_number(file);
  uint8_t* pixels = NULL;
  if (*channels && *width > 0 && *height > 0 && read_number(file) == 255 && fgetc(file) != EOF) {
    size_t size = (size_t)*width * *height * *channels;
    if ((pixels = malloc(size)) && fread(pixels, 1, size, file) != size) {
      free(pixels);
      pixels = NULL;
    }
  }
  fclose(file);
  return pixels;
}

static int write_masks(const char* path, const tvm_mrcnn_result* result, int width, int height) {
  FILE* file = fopen(path, "wbx"); /* never over another file */
  if (!file) return 0;
  for (size_t i = 0; i < tvm_mrcnn_count(result); ++i) {
    const tvm_mrcnn_detection* found = tvm_mrcnn_get(result, i);
    fprintf(file, "P5\n%d %d\n255\n", width, height);
    for (int y = 0; y < height; ++y) {
      for (int x = 0; x < width; ++x) fputc(255 * tvm_mrcnn_mask_at(found, x, y), file);
    }
  }
  int failed = ferror(file);
  return fclose(file) == 0 && !failed;
}

int main(int argc, char** argv) {
  if (argc < 3 || argc > 4) {
    fprintf(stderr, "usage: %s ARTIFACT IMAGE.ppm [MASKS.pgm]\n", argv[0]);
    return 2;
  }
  int width, height, channels;
  uint8_t* pixels = read_image(argv[2], &width, &height, &channels);
  if (!pixels) {
    fprintf(stderr, "error: %s cannot be read as a binary PPM or PGM file of 8 bits.\n", argv[2]);
    return 1;
  }

  tvm_mrcnn_model* model = tvm_mrcnn_load(argv[1], 0, 0);
  tvm_mrcnn_result* result =
      model ? tvm_mrcnn_run(model, pixels, width, height, channels, 0, TVM_MRCNN_DEFAULT, TVM_MRCNN_DEFAULT) : NULL;
  int status = !result;
  if (!result) fprintf(stderr, "error: %s\n", tvm_mrcnn_last_error());

  for (size_t i = 0; i < tvm_mrcnn_count(result); ++i) {
    const tvm_mrcnn_detection* found = tvm_mrcnn_get(result, i);
    printf("%.9g %.9g %.9g %.9g %.9g %lld %s\n", found->x1, found->y1, found->x2, found->y2, found->score,
           (long long)found->class_id, found->class_name);
  }
  if (result && argc == 4 && !write_masks(argv[3], result, width, height)) {
    perror(argv[3]);
    status = 1;
  }

  tvm_mrcnn_free_result(result);
  tvm_mrcnn_free(model);
  free(pixels);
  return status;
}
