"""Accuracy budgets: how far a model's outputs may be from the reference's, in the user's own measures."""

from .budget import Budget, Scores, magnified
from .measure import Outputs

__all__ = ["Budget", "Outputs", "Scores", "magnified"]
