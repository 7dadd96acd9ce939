"""Training the subspace baselines on the principal components of one vector per clip."""

from functools import partial

import numpy as np
from sklearn.decomposition import PCA
from threadpoolctl import threadpool_limits

from sser_hpc.methods.interface import TrainingContext, TrainingGenerator, get_class_mask
from sser_hpc.methods.linear.problem import LinearProblem, Solution, train_linear_model
from sser_hpc.methods.subspace import objectives
from sser_hpc.training import ridge
from sser_hpc.training.class_weights import compute_balancing_weights

_COMPONENT_COUNT = 256  # the solver would take minutes at an encoder's width


def _solve(problem: LinearProblem, term: objectives.AlignmentTerm) -> Solution:
    task = problem.context.task
    target = problem.read_target()
    distributions = problem.targets
    rows = np.concatenate([problem.source, target])
    basis = PCA(min(_COMPONENT_COUNT, len(rows) - 1, rows.shape[1]), random_state=0).fit(rows).components_.T
    center = np.average(problem.source, axis=0, weights=compute_balancing_weights(distributions))
    reduced_source, reduced_target = np.split((rows @ basis - center @ basis).astype(np.float64), [len(problem.source)])
    is_allowed = distributions.any(axis=0) & get_class_mask(task, task.target[0].corpus)
    with threadpool_limits(1):  # thousands of small solves, which threads only slow down
        projection = objectives.fit_projection(
            reduced_source, distributions, reduced_target, is_allowed, term, problem.context.spec.subspace
        )
    weights = basis @ projection / (ridge.TEMPERATURE * (reduced_source @ projection).std() + 1e-12)
    return ridge.LinearHead(np.vstack([weights, -center @ weights]).astype(np.float32)), []


def train_dosl_style(context: TrainingContext) -> TrainingGenerator:
    """Train `context` with the source's and the target's means aligned."""
    return train_linear_model(context, partial(_solve, term=objectives.compute_marginal_difference))


def train_jdar(context: TrainingContext) -> TrainingGenerator:
    """Train `context` with the overall means and each class's means aligned."""
    return train_linear_model(context, partial(_solve, term=objectives.compute_joint_differences))


def train_jiasl_style(context: TrainingContext) -> TrainingGenerator:
    """Train `context` so that a few source clips reconstruct each target clip."""
    return train_linear_model(context, partial(_solve, term=objectives.compute_reconstruction_errors))
