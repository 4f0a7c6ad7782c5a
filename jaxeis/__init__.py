from .check import check_game
from .core import Game, Plan, Solution
from .discretize import discretize
from .eis import EIS
from .evaluate import *
from .exact import value_iteration
from .explore import *
from .neighbors import NearestNeighbors
from .neural import Neural
from .noise import Choice, Key, Normal, Uniform
from .regress import Grid
from .search import SparseSampling
from .solve import solve
from .tabular import TabularGame
from .mcts import PUCT, FixedDepthMCTS, GumbelMCTS
from .adapters.pgx import from_pgx
from .adapters.gymnax import from_gymnax
from .adapters.gymnasium import from_gymnasium
