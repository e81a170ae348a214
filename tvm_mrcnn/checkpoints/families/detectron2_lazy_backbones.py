"""The `backbone` of a LazyConfig: a ResNet with or without an FPN, or a ViT with its simple pyramid."""

from tvm_mrcnn.checkpoints.claims import Claims
from tvm_mrcnn.checkpoints.configs.values import TARGET, Section
from tvm_mrcnn.checkpoints.families.detectron2_lazy_sections import call, callable_at, checked, read_norm
from tvm_mrcnn.checkpoints.layers import Layers
from tvm_mrcnn.checkpoints.settings import Settings
from tvm_mrcnn.spec.backbones.vit import Vit

_SCALES = (4, 2, 1, 0.5)


def read(settings: Settings, layers: Layers, model: Section) -> None:
    backbone = model.section("backbone")
    kind = backbone.allow_kind("FPN", "SimpleFeaturePyramid", "ResNet", key=TARGET)
    if kind == "SimpleFeaturePyramid":
        _read_vit(settings, layers, backbone)
    elif kind == "FPN":
        _read_resnet(settings, layers, backbone.section("bottom_up"))
        checked(backbone, kind, "bottom_up in_features out_channels norm top_block", fuse_type="sum", square_pad=0)
        call(backbone, "top_block", "LastLevelMaxPool", "")
        backbone.allow("in_features", [f"res{s.bit_length() - 1}" for s in settings.detector.neck.strides[:-1]])
        read_norm(settings, layers, backbone, "norm", "fpn")
    else:
        _read_resnet(settings, layers, backbone)
    if (kind == "FPN") != layers.shapes.has(r"fpn\."):
        fact = f"the checkpoint has {'no' if kind == 'FPN' else 'an'} FPN"
        raise Claims(backbone, layers).contradiction(TARGET, kind, fact)


def read_square(settings: Settings, backbone: Section) -> None:
    if backbone.get("square_pad"):
        settings.copy_from(backbone, size_divisor="square_pad")
        settings.read("square_input", lambda: True)
        settings.assume(min_size=settings.config.size_divisor, max_size=settings.config.size_divisor)


def read_stages(settings: Settings, layers: Layers, stages: Section, pattern: str) -> None:
    if callable_at(stages, "block_class")[0] not in (None, "BottleneckBlock", "BasicBlock"):
        raise stages.refusal("block_class", "it must be BottleneckBlock or BasicBlock")
    read_norm(settings, layers, stages, "norm", pattern)
    if settings.is_stated("stride_in_1x1") and "stride_in_1x1" not in settings.overrides:
        stages.allow("stride_in_1x1", settings.config.stride_in_1x1, default=False)
    settings.read("stride_in_1x1", lambda: stages.get("stride_in_1x1", False))


def _read_resnet(settings: Settings, layers: Layers, resnet: Section) -> None:
    checked(resnet, "ResNet", "stem stages out_features")
    read_norm(settings, layers, call(resnet, "stem", "BasicStem", "in_channels out_channels norm"), "norm", "stem")
    shapes = "depth block_class in_channels out_channels bottleneck_channels_per_block num_groups"
    stages = call(resnet, "stages", "make_default_stages", f"{shapes} stride_in_1x1 norm")
    Claims(stages, layers).depth("depth", stages.get("depth"))
    read_stages(settings, layers, stages, "stage")


def _read_vit(settings: Settings, layers: Layers, pyramid: Section) -> None:
    shapes = "img_size patch_size in_chans embed_dim depth num_heads mlp_ratio qkv_bias use_abs_pos use_rel_pos"
    others = "window_size window_block_indexes norm_layer act_layer pretrain_img_size pretrain_use_cls_token"
    net = call(pyramid, "net", "ViT", f"{shapes} {others} out_feature", residual_block_indexes=[])
    checked(pyramid, "SimpleFeaturePyramid", "net in_feature out_channels scale_factors top_block square_pad norm")
    pyramid.allow("norm", "LN")
    read_norm(settings, layers, pyramid, "norm", "simple")
    call(pyramid, "top_block", "LastLevelMaxPool", "")
    if not pyramid.get("square_pad"):
        raise pyramid.refusal("square_pad", "a ViT is compiled for one square, whose side this must give")
    read_square(settings, pyramid)

    claims, depth, vit = Claims(net, layers), net.get("depth", 12), settings.detector.backbone
    if not isinstance(vit, Vit) or depth != len(vit.blocks):
        raise claims.contradiction("depth", depth, f"the checkpoint has {vit.summary}")
    for key, default, present in (("use_abs_pos", True, vit.positions), ("use_rel_pos", False, vit.blocks[0].axes)):
        if bool(net.get(key, default)) != bool(present):
            raise claims.contradiction(key, not present, f"the checkpoint {'has' if present else 'lacks'} those tables")
    pyramid.allow("scale_factors", [s for i, s in enumerate(_SCALES) if layers.shapes.has(rf"simple{i}\.")])
    for key, wanted in (("act_layer", "GELU"), ("norm_layer", "LayerNorm")):
        kind, arguments = callable_at(net, key)
        if kind not in (None, wanted):
            raise net.refusal(key, f"it is {kind}, and must be {wanted}")
        checked(arguments, wanted, "eps", approximate="none")
    settings.read("layer_norm_eps", lambda: callable_at(net, "norm_layer")[1].get("eps", 1e-5))
    settings.read("vit_heads", lambda: net.get("num_heads", 12))
    settings.read(
        "vit_windows",
        lambda: [net.get("window_size", 0) * (block in net.get("window_block_indexes", ())) for block in range(depth)],
    )
