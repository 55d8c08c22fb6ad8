"""Trainers, evaluation, and the files of a run. See docs/training.md."""

from leadnet_ext.training.attribute_model import AttributeModel, load_attribute_model
from leadnet_ext.training.checkpoint import History
from leadnet_ext.training.config import BaseConfig, Config
from leadnet_ext.training.distributed import select_device
from leadnet_ext.training.episodic import EpisodicTrainer
from leadnet_ext.training.evaluation import EpisodeSet, evaluate, wants_view
from leadnet_ext.training.inputs import Inputs, encode_rows
from leadnet_ext.training.loop import Progress, Trainer
from leadnet_ext.training.model_file import TrainedModel, load_model
from leadnet_ext.training.pretraining import pretrain
from leadnet_ext.training.run import Run
from leadnet_ext.training.run_data import Selection, select_rows
from leadnet_ext.training.run_evaluation import evaluate_run
from leadnet_ext.training.scores import AttributeScores, Evaluation, Interval, Scores
from leadnet_ext.training.settings import Pairs, Runtime, Schedule

__all__ = [
    "AttributeModel",
    "AttributeScores",
    "BaseConfig",
    "Config",
    "EpisodeSet",
    "EpisodicTrainer",
    "Evaluation",
    "History",
    "Inputs",
    "Interval",
    "Pairs",
    "Progress",
    "Run",
    "Runtime",
    "Schedule",
    "Scores",
    "Selection",
    "TrainedModel",
    "Trainer",
    "encode_rows",
    "evaluate",
    "evaluate_run",
    "load_attribute_model",
    "load_model",
    "pretrain",
    "select_device",
    "select_rows",
    "wants_view",
]
