"""Launching, performing and monitoring the steps of a plan, and collecting their results."""
