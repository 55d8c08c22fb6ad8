"""Data sets on disk, their splits and cache, augmentation, and the episode sampler."""

from leadnet_ext.data.augment import Augmentation
from leadnet_ext.data.cache import RowStore, cache_rows
from leadnet_ext.data.dataset import Dataset, dataset_from_arrays
from leadnet_ext.data.errors import DataError
from leadnet_ext.data.labels import Labels
from leadnet_ext.data.layouts import open_dataset, open_inputs
from leadnet_ext.data.preprocessing import Preprocessing, choose_preprocessing
from leadnet_ext.data.sampler import Episodes, EpisodeSampler, SmallClassesError
from leadnet_ext.data.splits import Splits, split_dataset

__all__ = [
    "Augmentation",
    "DataError",
    "Dataset",
    "EpisodeSampler",
    "Episodes",
    "Labels",
    "Preprocessing",
    "RowStore",
    "SmallClassesError",
    "Splits",
    "cache_rows",
    "choose_preprocessing",
    "dataset_from_arrays",
    "open_dataset",
    "open_inputs",
    "split_dataset",
]
