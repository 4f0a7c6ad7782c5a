"""Time to a good return on gymnax tasks, compilation included, beside rejax.

Rejax only samples episodes, while `solve` may simulate from any state, so the methods differ.
Each side stops once it has the return: rejax is judged every 10,000 steps, off the clock, and
`solve` gets the smallest budget on a ladder at which its five seeds average the return.
"""

import gymnax
import jax
import numpy as np

import jaxeis

from .harness import KEY, in_fresh_process, installed, once, report

# The return to reach, and the wanted speed-up.
TASKS = {
    "Pendulum-v1": (-155, 5),
    "MountainCar-v0": (-100, 5),
    "CartPole-v1": (495, 2),
    "Acrobot-v1": (-85, 2),
}
BUDGETS = 2.5e5, 5e5, 1e6, 1.5e6, 2e6, 4e6, 8e6, 16e6
MAX_STEPS = 2_000_000

# The settings are those in rejax's configs/gymnax, where PPO is not tuned for MountainCar.
_SMALL = {
    "num_envs": 5,
    "num_steps": 100,
    "num_epochs": 5,
    "num_minibatches": 5,
    "learning_rate": 7.5e-4,
    "max_grad_norm": 0.5,
    "agent_kwargs": {"activation": "tanh"},
}
_PENDULUM = {
    "num_envs": 100,
    "num_steps": 100,
    "num_epochs": 10,
    "num_minibatches": 10,
    "gamma": 0.995,
    "learning_rate": 1e-3,
    "max_grad_norm": 10,
    "ent_coef": 0.0,
    "normalize_observations": True,
    "agent_kwargs": {"activation": "swish"},
}
_MOUNTAIN_CAR = {
    "agent": "DuelingQNetwork",
    "agent_kwargs": {"activation": "tanh"},
    "num_envs": 5,
    "buffer_size": 10_000,
    "fill_buffer": 1000,
    "batch_size": 100,
    "max_grad_norm": 10,
    "learning_rate": 0.005,
    "num_epochs": 5,
    "total_timesteps": 100_000,
    "target_update_freq": 200,
    "exploration_fraction": 0.5,
    "gamma": 1.0,
}
PEERS = {
    "Pendulum-v1": ("PPO", _PENDULUM),
    "MountainCar-v0": ("DQN", _MOUNTAIN_CAR),
    "CartPole-v1": ("PPO", _SMALL),
    "Acrobot-v1": ("PPO", _SMALL | {"normalize_observations": True}),
}


class FiveResults:
    """gymnax 1.1 returns two flags from `step`, where rejax expects one."""

    def __init__(self, env):
        self.env = env

    def __getattr__(self, name):
        return getattr(vars(self)["env"], name)

    def __deepcopy__(self, _):
        return self

    def step(self, *arguments):
        observation, state, reward, *flags, info = self.env.step(*arguments)
        return observation, state, reward, flags[0] | flags[-1], info


def mean_return(env, params, act):
    """Over 256 episodes in gymnax's own loop; `act(observation, state, key)`."""

    def episode(key):
        def move(carry, key):
            observation, state, total, over = carry
            *seen, reward, done, _ = FiveResults(env).step(
                key, state, act(observation, state, key), params
            )
            return (*seen, total + reward * ~over, over | done), None

        start = *env.reset(key, params), 0.0, False
        return jax.lax.scan(move, start, jax.random.split(key, params.max_steps_in_episode))[0][2]

    return jax.vmap(episode)(jax.random.split(KEY, 256)).mean()


def _ours(name, seeds, budget):
    """The first run's seconds, and each seed's return."""
    env, params = gymnax.make(name)
    game = jaxeis.from_gymnax(env, params)
    keys = [jax.random.key(seed) for seed in range(seeds)]
    runs = [once(lambda key=key: jaxeis.solve(key, game, budget=budget)) for key in keys]
    judge = jax.jit(
        lambda policy: mean_return(env, params, lambda _, x, k: game.actions[policy(x).argmax()])
    )
    return runs[0][0], [float(judge(solution.policy)) for _, solution in runs]


def _cheapest(name, seeds):
    for budget in BUDGETS:
        try:
            seconds, returns = in_fresh_process(_ours, name, seeds, budget)
        except ValueError:  # the budget does not cover the first stage
            continue
        if np.mean(returns) >= TASKS[name][0]:
            return budget, seconds
    return np.inf, np.inf


def _theirs(name, seeds):
    """Seconds to compile, and each seed's seconds of training and whether it got the return."""
    import rejax

    (env, params), (method, settings) = gymnax.make(name), PEERS[name]
    agent = getattr(rejax, method).create(env=FiveResults(env), env_params=params, **settings)
    chunk = 10_000 // (agent.num_envs * getattr(agent, "num_steps", 1))

    def act(state, observation, key):
        if method == "DQN":
            return agent.make_act(state)(observation, key)
        if agent.normalize_observations:
            observation = agent.normalize_obs(state.obs_rms_state, observation)
        policy = agent.actor.apply(state.actor_ts.params, observation[None], method="_action_dist")
        return policy.mode()[0]  # better than rejax's own sampling

    setup, state = once(lambda: jax.jit(agent.init_state)(KEY))
    train = jax.jit(lambda s: jax.lax.fori_loop(0, chunk, lambda _, s: agent.train_iteration(s), s))
    setup += once(lambda: train(state))[0] - once(lambda: train(state))[0]
    judge = jax.jit(lambda s: mean_return(env, params, lambda x, _, key: act(s, x, key)))
    times, structure = [], jax.tree.structure(state)
    for seed in range(seeds):
        leaves, spent = jax.tree.leaves(jax.jit(agent.init_state)(jax.random.key(seed))), 0.0
        state = structure.unflatten(leaves)
        for _ in range(MAX_STEPS // 10_000):
            seconds, state = once(lambda s=state: train(s))
            spent += seconds
            if (reached := bool(judge(state) >= TASKS[name][0])) or spent > 30:
                break
        times.append((spent, reached))
    return setup, times


def returns(quick: bool) -> None:
    """With the defaults."""
    for name, (goal, _) in list(TASKS.items())[: 1 if quick else 4]:
        seconds, found = in_fresh_process(_ours, name, *((1, 2e6) if quick else (5, 1e8)))
        figure = f"return {np.mean(found):.1f}, at worst {min(found):.1f}; {seconds:.0f} s"
        report(name, figure, str(goal), np.mean(found) >= goal)


def times(quick: bool) -> None:
    if quick or not installed("rejax"):
        return
    for name, (_, target) in TASKS.items():
        (budget, ours), (setup, runs) = _cheapest(name, 5), in_fresh_process(_theirs, name, 5)
        theirs = setup + np.median([seconds for seconds, _ in runs])
        figure = (
            f"{ours:.1f} s with a budget of {budget:.2g}; {PEERS[name][0]} {theirs:.1f} s, with "
            f"{sum(reached for _, reached in runs)} of 5 seeds getting there; {theirs / ours:.1f}x"
        )
        report(name, figure, f"{target}x", theirs >= target * ours)


PARTS = [returns, times]
