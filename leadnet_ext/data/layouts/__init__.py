"""Recognising how a data set is laid out on disk."""

from leadnet_ext.data.layouts.detect import open_dataset, open_inputs
from leadnet_ext.data.layouts.folders import open_class_folders

__all__ = ["open_class_folders", "open_dataset", "open_inputs"]
