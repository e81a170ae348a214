"""Follows objects through a video: python examples/track.py ARTIFACT VIDEO"""

import sys

from trackers import ByteTrackTracker

from tvm_mrcnn import Module

module, tracker = Module.load(sys.argv[1]), ByteTrackTracker()
for found in module.stream(sys.argv[2], masks=False):
    tracked = tracker.update(found.to_supervision())
    tracked = tracked[tracked.tracker_id >= 0]  # a new object gets its id once it is seen again
    for identity, name, box in zip(tracked.tracker_id, tracked["class_name"], tracked.xyxy, strict=True):
        print(found.frame, identity, name, *box.round().astype(int))
