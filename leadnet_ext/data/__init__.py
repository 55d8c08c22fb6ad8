"""Data sets on disk, their splits and cache, augmentation, and the episode sampler."""

from leadnet_ext.data.errors import DataError
from leadnet_ext.data.labels import Labels
from leadnet_ext.data.sampler import Episodes, EpisodeSampler, SmallClassesError

__all__ = ["DataError", "EpisodeSampler", "Episodes", "Labels", "SmallClassesError"]
