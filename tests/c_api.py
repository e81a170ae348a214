"""The C library, through ctypes."""

import ctypes

import numpy as np

from tvm_mrcnn.runtime import libraries

_HANDLE, _INT, _SIZE, _FLOAT = ctypes.c_void_p, ctypes.c_int, ctypes.c_size_t, ctypes.c_float


class Detection(ctypes.Structure):
    _fields_ = (
        ("box", _FLOAT * 4),
        ("score", _FLOAT),
        ("class_id", ctypes.c_int64),
        ("class_name", ctypes.c_char_p),
        ("window", ctypes.c_int32 * 4),
        ("bits", _HANDLE),
        ("keypoints", ctypes.POINTER(_FLOAT)),
        ("keypoint_count", ctypes.c_int32),
    )


class Image(ctypes.Structure):
    _fields_ = (
        ("pixels", _HANDLE),
        *((name, _INT) for name in ("width", "height", "channels")),
        ("stride", _SIZE),
        ("pixel_type", _INT),
        ("on_gpu", _INT),
    )

    @classmethod
    def of(cls, array):
        height, width, channels = array.shape
        kind = ["uint8", "uint16", "float32"].index(array.dtype.name)
        return cls(array.ctypes.data, width, height, channels, array.strides[0], kind, 0)


class Options(ctypes.Structure):
    _fields_ = (
        ("size", _SIZE),
        *((name, _FLOAT) for name in ("score_threshold", "nms_threshold", "mask_threshold")),
        *((name, _INT) for name in ("max_detections", "max_proposals", "masks")),
        ("scale", ctypes.c_double),
        ("classes", ctypes.POINTER(ctypes.c_int64)),
        ("class_count", _SIZE),
    )


class Api:
    def __init__(self, path):
        libraries.load_runtime()  # the loader then takes this copy for the library's own
        library = ctypes.CDLL(str(path))
        for name, (result, *arguments) in {
            "load": (_HANDLE, ctypes.c_char_p, _INT, _INT),
            "channels": (_INT, _HANDLE),
            "pixel_type": (_INT, _HANDLE),
            "class_id": (ctypes.c_int64, _HANDLE, ctypes.c_char_p),
            "run": (_HANDLE, _HANDLE, _HANDLE, _INT, _INT, _INT, _SIZE, _FLOAT, _INT),
            "run_batch": (_INT, _HANDLE, _HANDLE, _SIZE, _HANDLE, _HANDLE),
            "count": (_SIZE, _HANDLE),
            "get": (ctypes.POINTER(Detection), _HANDLE, _SIZE),
            "last_error": (ctypes.c_char_p,),
            "free_result": (None, _HANDLE),
            "free": (None, _HANDLE),
        }.items():
            function = getattr(library, f"tvm_mrcnn_{name}")
            function.restype, function.argtypes = result, arguments
            setattr(self, name, function)

    def call(self, model, picture, threshold=-1, most=-1):
        height, width, channels = picture.shape
        return self.run(model, picture.ctypes.data, width, height, channels, picture.strides[0], threshold, most)

    def batch(self, model, pictures, classes=None, **given):
        """The rows of each result, or the error."""
        images = (Image * len(pictures))(*(Image.of(x) if isinstance(x, np.ndarray) else x for x in pictures))
        options, results = Options(ctypes.sizeof(Options), -1, -1, -1, -1, -1, 1, -1), (_HANDLE * len(pictures))()
        if classes is not None:
            given |= {"classes": (ctypes.c_int64 * (len(classes) + 1))(*classes), "class_count": len(classes)}
        for name, value in given.items():
            setattr(options, name, value)
        if self.run_batch(model, images, len(images), ctypes.byref(options), results):
            assert not any(results)
            return self.last_error().decode()
        return [self.rows(result) for result in results]

    def rows(self, result):
        assert result, self.last_error()
        found = [self.get(result, index).contents for index in range(self.count(result))]
        rows = [
            (
                *([*one.box], one.score, one.class_name.decode()),
                ctypes.string_at(one.bits, one.window[3] * -(-one.window[2] // 8)),
                one.keypoints[: 3 * one.keypoint_count],
            )
            for one in found
        ]
        self.free_result(result)
        return rows


def rows(found):
    """The same of Python's result."""
    bits = [mask.bits.tobytes() for mask in found.box_masks] if found.box_masks else [b""] * len(found)
    points = [[]] * len(found) if found.keypoints is None else [own.ravel().tolist() for own in found.keypoints]
    columns = (found.xyxy.tolist(), found.confidence.tolist(), found.class_name.tolist(), bits, points)
    return list(zip(*columns, strict=True))
