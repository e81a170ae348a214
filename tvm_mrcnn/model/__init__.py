"""A detector as a Relax function, a file per part, built from its description in `spec/`."""

import importlib
import pkgutil

# Each part's file registers its builder with `parts`.
for _kind in ("backbones", "necks", "heads"):
    for _module in pkgutil.iter_modules(importlib.import_module(f"{__name__}.{_kind}").__path__):
        importlib.import_module(f"{__name__}.{_kind}.{_module.name}")
