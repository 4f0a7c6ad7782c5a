"""Time to a good return on gymnax tasks, compilation included, beside rejax's PPO.

PPO only samples episodes, while `solve` may simulate from any state, so the methods differ.
The PPO settings are those in rejax's configs/gymnax; its authors did not fit MountainCar's.
"""

import gymnax
import jax
import numpy as np

import jaxeis

from .harness import KEY, in_fresh_process, installed, once, report

# The return to reach, the wanted speed-up, and solve's budget.
TASKS = {
    "Pendulum-v1": (-155, 5, 2.05e6),
    "MountainCar-v0": (-100, 5, 1.6e6),
    "CartPole-v1": (495, 2, 1.2e6),
    "Acrobot-v1": (-85, 2, 6e6),
}
_SMALL = {
    "num_envs": 5,
    "num_steps": 100,
    "num_epochs": 5,
    "num_minibatches": 5,
    "learning_rate": 7.5e-4,
}
_SMALL |= {"max_grad_norm": 0.5, "agent_kwargs": {"activation": "tanh"}}
PPO = {
    "Pendulum-v1": {
        **{
            "num_envs": 100,
            "num_steps": 100,
            "num_epochs": 10,
            "num_minibatches": 10,
            "gamma": 0.995,
        },
        **{
            "learning_rate": 1e-3,
            "max_grad_norm": 10,
            "ent_coef": 0.0,
            "normalize_observations": True,
        },
        "agent_kwargs": {"activation": "swish"},
    },
    "MountainCar-v0": _SMALL
    | {
        "num_envs": 10,
        "num_steps": 20,
        "learning_rate": 2.5e-4,
        "gae_lambda": 0.98,
        "ent_coef": 0.0,
    },
    "CartPole-v1": _SMALL,
    "Acrobot-v1": _SMALL | {"normalize_observations": True},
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


def _ours(name, seeds):
    env, params = gymnax.make(name)
    game = jaxeis.from_gymnax(env, params)
    runs = [
        once(lambda s=s: jaxeis.solve(jax.random.key(s), game, budget=TASKS[name][2]))
        for s in range(seeds)
    ]
    judge = jax.jit(
        lambda policy: mean_return(env, params, lambda _, x, k: game.actions[policy(x).argmax()])
    )
    return runs[0][0], [float(judge(solution.policy)) for _, solution in runs]


def _ppo(name, seeds, limit=300_000):
    """Seconds to compile, and each seed's seconds of training until it reaches the return."""
    import rejax

    env, params = gymnax.make(name)
    ppo = rejax.PPO.create(env=FiveResults(env), env_params=params, **PPO[name])
    chunk = 10_000 // (ppo.num_envs * ppo.num_steps)
    setup, state = once(lambda: jax.jit(ppo.init_state)(KEY))
    train = jax.jit(lambda s: jax.lax.fori_loop(0, chunk, lambda _, s: ppo.train_iteration(s), s))
    setup += (compiled := once(lambda: train(state)))[0] - once(lambda: train(compiled[1]))[0]
    judge = jax.jit(lambda s: mean_return(env, params, lambda x, _, key: ppo.make_act(s)(x, key)))
    times, structure = [], jax.tree.structure(state)
    for seed in range(seeds):
        state, spent = (
            structure.unflatten(jax.tree.leaves(ppo.init_state(jax.random.key(seed)))),
            0.0,
        )
        for _ in range(limit // 10_000):
            seconds, state = once(lambda s=state: train(s))
            spent += seconds
            if reached := bool(judge(state) >= TASKS[name][0]):
                break
        times.append((spent, reached))
    return setup, times


def tasks(quick: bool) -> None:
    for name, (goal, target, _) in list(TASKS.items())[: 1 if quick else 4]:
        seconds, returns = in_fresh_process(_ours, name, 1 if quick else 5)
        figure = f"return {np.mean(returns):.1f}, at worst {min(returns):.1f}; {seconds:.1f} s"
        report(name, figure, str(goal), np.mean(returns) >= goal)
        if not quick and installed("rejax"):
            setup, times = in_fresh_process(_ppo, name, 3)
            theirs, reached = setup + np.median([t for t, _ in times]), sum(r for _, r in times)
            figure = (
                f"{theirs:.1f} s, {reached} of 3 seeds reaching it in 300,000 steps; "
                f"{theirs / seconds:.1f}x"
            )
            report("  PPO", figure, f"{target}x", theirs >= target * seconds)


PARTS = [tasks]
