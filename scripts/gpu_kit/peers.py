"""R50-FPN at fp16 on what else the GPU machine has."""

import copy
import functools
import importlib
import importlib.util
import io
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from gpu_kit import models
from gpu_kit.bench import Bench, Row, image, images, speed


def compiled(bench: Bench) -> Iterator[Row]:
    """Only the learned parts are compiled. Between them, shapes depend on the data and would break the graph."""
    model, pixels = models.source(bench, "r50")[0].to(memory_format=torch.channels_last), images()[0]
    heads, torch.backends.cudnn.benchmark = model.roi_heads, True

    @torch.inference_mode()
    def scores() -> torch.Tensor:
        with torch.autocast(torch.device(bench.place).type, torch.float16, enabled=bench.place != "cpu"):
            return torch.as_tensor(model([models.as_tensor(pixels, bench.place)])[0]["scores"]).cpu()

    def timed(name: str) -> Row:
        count, ms = len(scores()), bench.milliseconds(scores)
        return speed(f"r50 fp16 {name}", f"{ms:.2f} ms, with masks left on the GPU", count, ms=ms)

    yield timed("autocast")
    parts = model.backbone, model.rpn.head, heads.box_head, heads.box_predictor, heads.mask_head, heads.mask_predictor
    for part in parts:
        part.compile(dynamic=False)
    yield timed("torch.compile")


@torch.inference_mode()
def layers(bench: Bench) -> Iterator[Row]:
    """cuDNN and cuBLAS on each layer by itself, as torch calls them, without residuals and activations."""
    model, shapes = models.source(bench, "r50")[0], []
    kinds = nn.Conv2d | nn.ConvTranspose2d | nn.Linear
    names: dict[nn.Module, str] = {layer: name for name, layer in model.named_modules() if isinstance(layer, kinds)}
    hooks = [layer.register_forward_pre_hook(lambda own, x: shapes.append((own, x[0].shape))) for layer in names]
    model([models.as_tensor(images()[0], bench.place)])
    for hook in hooks:
        hook.remove()
    torch.backends.cudnn.benchmark, times, calls = True, {}, []
    for layer, shape in shapes:
        if (key := (repr(layer), shape)) not in times:
            layout = torch.channels_last if len(shape) == 4 else torch.contiguous_format
            x = torch.randn(shape, device=bench.place).to(torch.float16, memory_format=layout)
            job = functools.partial(copy.deepcopy(layer).half().to(memory_format=layout), x)  # type: ignore[call-overload]
            job()
            times[key] = bench.milliseconds(job, models.waiter(bench.place), share=0.05)
        calls.append({"layer": names[layer], "input": [*shape], "ms": round(times[key], 4)})
    total = sum(times[repr(layer), shape] for layer, shape in shapes)
    yield {"name": "r50 fp16 cuDNN", "text": f"{total:.2f} ms in {len(calls)} layers", "ms": total, "calls": calls}


class _Learned(nn.Module):
    """The layers with weights, on inputs of fixed shapes."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: torch.Tensor, boxes: torch.Tensor, masks: torch.Tensor) -> tuple[torch.Tensor, ...]:
        heads, levels = self.model.roi_heads, [*self.model.backbone(pixels).values()]
        logits, deltas = self.model.rpn.head(levels)
        predicted = *heads.box_predictor(heads.box_head(boxes)), heads.mask_predictor(heads.mask_head(masks))
        return *levels[:4], *logits, *deltas, *predicted


def learned_parts(bench: Bench) -> bytes:
    """As ONNX in float16, for the large image, with as many proposals and detections as the model's limits allow."""
    model, spec = models.source(bench, "r50")
    pixels, width = models.as_tensor(image(bench.side, bench.side))[None], model.backbone.out_channels
    rois = (spec.config.rpn_post_nms_top_n, width, 7, 7), (spec.config.max_detections, width, 14, 14)
    inputs, file = tuple(x.to(bench.place).half() for x in (pixels, *map(torch.rand, rois))), io.BytesIO()
    torch.onnx.export(_Learned(model).half().eval(), inputs, file, opset_version=17, dynamo=False)  # type: ignore[arg-type]
    return file.getvalue()


def tensorrt(bench: Bench) -> Iterator[Row]:
    """Selection and pooling would need its plugins, so this is less than its time for the whole model."""
    name = f"TensorRT at {bench.side}"
    if missing := [package for package in ("tensorrt", "onnx") if not importlib.util.find_spec(package)]:
        yield {"name": name, "text": f"not measured: {missing[0]} is not installed"}
        return
    trt = importlib.import_module("tensorrt")
    builder = trt.Builder(logger := trt.Logger(trt.Logger.ERROR))
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    if not (parser := trt.OnnxParser(network, logger)).parse(learned_parts(bench)):
        raise RuntimeError(str(parser.get_error(0)))
    runtime, plan = trt.Runtime(logger), builder.build_serialized_network(network, builder.create_builder_config())
    engine = runtime.deserialize_cuda_engine(plan)
    context, stream, tensors = engine.create_execution_context(), torch.cuda.Stream(), []
    for own in map(engine.get_tensor_name, range(engine.num_io_tensors)):
        tensors.append(torch.rand(tuple(engine.get_tensor_shape(own)), dtype=torch.float16, device=bench.place))
        context.set_tensor_address(own, tensors[-1].data_ptr())
    torch.cuda.synchronize()
    ms = bench.milliseconds(lambda: context.execute_async_v3(stream.cuda_stream), stream.synchronize)
    yield {"name": name, "text": f"{ms:.2f} ms in the layers with weights alone (TensorRT {trt.__version__})", "ms": ms}
