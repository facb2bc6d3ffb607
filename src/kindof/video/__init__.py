"""Object tracking in a video file, a camera or a stream. Importing this package does not import `av`."""

from kindof.video.results import Event, Frame, TrackedDetection
from kindof.video.tracking import TrackingOptions, track, track_frames

__all__ = ["Event", "Frame", "TrackedDetection", "TrackingOptions", "track", "track_frames"]
