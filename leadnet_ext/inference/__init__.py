"""Using a trained model: labels, embeddings and a report. See docs/inference.md."""

from leadnet_ext.inference.classifier import Classifier, Predictions, predict
from leadnet_ext.inference.embeddings import Embeddings, embed, load_embeddings
from leadnet_ext.inference.encoding import pretrained_model
from leadnet_ext.inference.report import write_report

__all__ = [
    "Classifier",
    "Embeddings",
    "Predictions",
    "embed",
    "load_embeddings",
    "predict",
    "pretrained_model",
    "write_report",
]
