"""Solve, search and learn MDPs and turn-based zero-sum games in JAX."""

from . import games, plot, vaml
from .adapters.gymnasium import from_gymnasium
from .adapters.gymnax import from_gymnax
from .adapters.pgx import from_pgx
from .check import check_game
from .checkpoint import Checkpoint
from .core import Game, Plan, Solution
from .data import LoggedGame, Transitions
from .discretize import discretize
from .eis import EIS
from .evaluate import Planner, exploitability, play
from .exact import value_iteration
from .explore import BoltzmannPlay, CellCover, EpsilonGreedyPlay, UniformStates
from .gaussian import LinearGaussian, NeuralGaussian
from .mcts import PUCT, FixedDepthMCTS, GumbelMCTS
from .models import LowRankModel, TabularModel
from .neighbors import NearestNeighbors
from .neural import Neural
from .noise import Choice, Key, Normal, Uniform
from .regress import Grid
from .residual import bellman_residual, estimate_error
from .search import SparseSampling
from .solve import solve
from .storage import CheckpointError, load, save
from .tabular import TabularGame
from .vaml import IterVAML

__all__ = [
    "EIS",
    "PUCT",
    "BoltzmannPlay",
    "CellCover",
    "Checkpoint",
    "CheckpointError",
    "Choice",
    "EpsilonGreedyPlay",
    "FixedDepthMCTS",
    "Game",
    "Grid",
    "GumbelMCTS",
    "IterVAML",
    "Key",
    "LinearGaussian",
    "LoggedGame",
    "LowRankModel",
    "NearestNeighbors",
    "Neural",
    "NeuralGaussian",
    "Normal",
    "Plan",
    "Planner",
    "Solution",
    "SparseSampling",
    "TabularGame",
    "TabularModel",
    "Transitions",
    "Uniform",
    "UniformStates",
    "bellman_residual",
    "check_game",
    "discretize",
    "estimate_error",
    "exploitability",
    "from_gymnasium",
    "from_gymnax",
    "from_pgx",
    "games",
    "load",
    "play",
    "plot",
    "save",
    "solve",
    "value_iteration",
    "vaml",
]
