"""The operators, each written once as a TE compute with named stages. `schedules/` says how they run.

The three names here are for users' own graphs; see docs/operators.md. The modules beside them are internal.
"""

from tvm_mrcnn.ops.public import deform_roi_pool, modulated_deform_conv2d, roi_align

__all__ = ["deform_roi_pool", "modulated_deform_conv2d", "roi_align"]
