"""Recipes: TOML files that name a procedure and set its options. See docs/training.md."""

from leadnet_ext.recipes.loading import built_in_recipes, load_recipe
from leadnet_ext.recipes.procedures import PROCEDURES, Procedure, run_recipe

__all__ = ["PROCEDURES", "Procedure", "built_in_recipes", "load_recipe", "run_recipe"]
