"""Remedies for findings, each verified on the whole model before it is offered."""
