"""Results as tables, on standard output."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table

if TYPE_CHECKING:
    from leadnet_ext.training import Evaluation

_SECOND_TESTS = {
    "target_evaluation": "On the target data set",
    "runs_evaluation": "On the official runs",
}


def _print(heading: str, columns: list[str], rows: list[list[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for index, name in enumerate(columns):
        table.add_column(name, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, emoji=False, highlight=False)
    console.print(f"\n{heading}", soft_wrap=True)
    console.print(table)


def print_evaluation(evaluation: "Evaluation") -> None:
    ours, theirs = evaluation.leadnet, evaluation.protonet
    rows = [["all", f"{evaluation.n_episodes:,}", str(ours.accuracy), str(theirs.accuracy)]]
    if len(ours.attributes) > 1:
        rows += [
            [name, f"{s.n_episodes:,}", str(s.accuracy), str(theirs.attributes[name].accuracy)]
            for name, s in ours.attributes.items()
        ]
    _print(
        f"Accuracy in percent with 95% intervals, {evaluation.n_way}-way {evaluation.n_shot}-shot",
        ["labelled by", "episodes", "LeadNet", "ProtoNet"],
        rows,
    )
    how = "trained alike" if evaluation.protonet_trained else "on LeadNet's features, untrained"
    print(f"LeadNet less ProtoNet ({how}): {evaluation.gain}")


def print_classes(evaluation: "Evaluation", limit: int | None) -> None:
    """Each column's classes, the hardest first, and at most ``limit`` of them."""
    for column, scores in evaluation.leadnet.attributes.items():
        ours, theirs = scores.class_accuracy, evaluation.protonet.attributes[column].class_accuracy
        names = sorted(ours, key=ours.__getitem__)[:limit]
        cut = f": the hardest {limit} of {len(ours)} (--all-classes shows all)"
        _print(
            f"Accuracy per class of {column}{cut if len(names) < len(ours) else ''}",
            ["class", "LeadNet", "ProtoNet"],
            [[name, f"{ours[name]:.2f}", f"{theirs[name]:.2f}"] for name in names],
        )


def print_results(results: Mapping[str, Any]) -> None:
    """A run's ``results.json``: its evaluation if it has one, else its metrics."""
    from leadnet_ext.training import Evaluation

    if "evaluation" in results:
        print_evaluation(Evaluation.model_validate(results["evaluation"]))
        for key, heading in _SECOND_TESTS.items():
            if key in results:
                print(f"\n{heading}:")
                print_evaluation(Evaluation.model_validate(results[key]))
    else:
        rows = [[name, f"{value:.4g}"] for name, value in results["metrics"].items()]
        _print("Results", ["metric", "value"], rows)
