"""IterVAML beside a likelihood model of the same size and fitted Q-iteration, on paired seeds."""

import gymnax
import jax
import jax.numpy as jnp
import numpy as np

import jaxeis
from jaxeis import IterVAML, LowRankModel, NeuralGaussian, Transitions, backup, games, rules
from jaxeis.seeds import Seed
from tests import oracles

from .control import mean_return
from .harness import KEY, interval, race, report
from .regress import apply, by_hand, perceptron


def _seeds(quick: bool):
    return [jax.random.key(seed) for seed in range(2 if quick else 20)]


@jax.jit
def _simulated(key, game, states, actions):
    seeds = Seed.of(key).child(jnp.arange(len(actions)))
    after = jax.vmap(lambda *row: backup.simulate(game, *row))(states, actions, seeds)
    return Transitions(states, actions, after.reward, after.state, after.ended)


def _every_pair(key, game, each):
    return _simulated(
        key,
        game,
        *np.indices((game.num_states, game.num_actions, each), np.int32)[:2].reshape(2, -1),
    )


def _random(key, game, count):
    first, second, third = jax.random.split(key, 3)
    return _simulated(
        first,
        game,
        rules.sample(second, game, count),
        jax.random.randint(third, (count,), 0, game.num_actions),
    )


def _rivals(model, regressor):
    loops = {loss: IterVAML(model, regressor, loss) for loss in ("itervaml", "likelihood")}
    return loops | {"fitted Q": IterVAML(None, regressor)}


def four_rooms(quick: bool) -> None:
    game, moved, states = games.four_rooms(), games.four_rooms(goal=0), np.arange(104)

    def share(game, solution):
        policy = np.asarray(solution.policy(states))
        best, got = (
            jaxeis.value_iteration(game, policy=x).value(states).mean() for x in (None, policy)
        )
        return float(got / best)

    def frozen(model):
        tables = np.asarray(model.probabilities(), float)[..., :104]
        return jaxeis.value_iteration(
            jaxeis.TabularGame(tables / tables.sum(2, keepdims=True), moved.rewards, 0.95), 1e-3
        )

    data = [_every_pair(key, game, 50) for key in _seeds(quick)]
    for rank, loss in [(None, "itervaml")] + [
        (k, x) for k in ([2] if quick else [2, 10, 40, 104]) for x in ("itervaml", "likelihood")
    ]:
        loop = IterVAML(rank and LowRankModel(rank), loss=loss, holdout=0)
        solutions = [
            loop.run(key, game, 3 if quick else 50, d)
            for key, d in zip(_seeds(quick), data, strict=True)
        ]
        figure = f"{interval([share(game, s) for s in solutions])} of the optimal return"
        if rank:
            figure += (
                "; frozen, with the goal moved, "
                f"{interval([share(moved, frozen(s.model)) for s in solutions])}"
            )
        report(f"Four Rooms, {f'rank {rank}, {loss}' if rank else 'fitted Q-iteration'}", figure)


def garnet(quick: bool) -> None:
    uniform, states = np.full((50, 1), 1.0), np.arange(50)
    cases = [(None, "itervaml"), (None, "likelihood")] + [
        (m, x) for m in (2, 4, 16)[: 1 if quick else 3] for x in ("itervaml", "uncorrected")
    ]
    problems = []
    for seed, key in enumerate(_seeds(quick)):
        game = games.garnet(seed, actions=1)
        data = _every_pair(key, game, 50)
        logged = jaxeis.LoggedGame(data.state, 1, 0.9)  # one shape for every seed
        problems.append(
            (key, logged, data, jaxeis.value_iteration(game, policy=uniform).value(states))
        )
    for m, loss in cases:
        options = {
            "samples": m,
            "batch_size": 512,
            "steps": 30,
            "learning_rate": 0.03,
            "states": 50,
        }
        loop = IterVAML(LowRankModel(5, **options), loss=loss, policy=_only_action, holdout=0)
        errors = [
            (loop.run(k, g, 2 if quick else 50, d).value(states) - v) / v.std()
            for k, g, d, v in problems
        ]
        report(
            f"Garnet, {loss}, {f'm = {m}' if m else 'exact'}",
            f"RMSE over the std of V {interval([np.sqrt((e**2).mean()) for e in errors])}",
        )


def _only_action(state):
    return 0


class Cart(jaxeis.Game):
    """A double integrator with a quadratic cost."""

    discount: float = 0.9
    num_actions = 3
    noise = jaxeis.Normal()

    def step(self, state, action, noise):
        speed = state[1] + 0.3 * (action - 1) + 0.02 * noise
        return jnp.clip(jnp.stack([state[0] + 0.3 * speed, speed]), -1, 1), -(state[0] ** 2)

    def sample_state(self, key):
        return jax.random.uniform(key, (2,), minval=-1, maxval=1)


class Distracted(jaxeis.core.Wrapper):
    """A game beside coordinates that are predictable, complicated and irrelevant."""

    mixing: jax.Array

    def _overrides(self, method):
        return self.source._overrides(method)  # the methods below only unwrap the state

    def step(self, state, action, noise):
        after, reward = self.source.step(state[0], action, noise)
        return (after, jnp.sin(self.mixing @ state[1])), reward

    def maximizer(self, state):
        return self.source.maximizer(state[0])

    def features(self, state):
        return jaxeis.core.flatten(state)

    def sample_state(self, key):
        first, second = jax.random.split(key)
        others = jax.random.uniform(second, (len(self.mixing),), minval=-1, maxval=1)
        return self.source.sample_state(first), others

    initial_state = sample_state


def distractors(quick: bool) -> None:
    best = jaxeis.solve(KEY, Cart(), 0.05, budget=1e6 if quick else 1e7)
    regressor = jaxeis.Neural(hidden=(32, 32), steps=100, learning_rate=0.01)
    cases = [(base, size, 4) for base in (Cart(), games.CaseStudy()) for size in (0, 20, 50)]
    for base, size, units in [(Cart(), 2, 4)] if quick else [*cases, (Cart(), 20, 16)]:
        mixing = 2 * np.random.default_rng(0).normal(size=(size, size)) / max(size, 1) ** 0.5
        game, model = Distracted(base, mixing), NeuralGaussian((units,), steps=50)
        states = rules.sample(KEY, game, 512)

        def loss(loop, key, game=game, states=states):
            data = _random(key, game, 512 if quick else 20_000)
            solution = loop.run(key, game, 2 if quick else 20, data)
            if isinstance(game.source, Cart):
                got = jaxeis.play(KEY, game, solution, starts=states, steps=60).mean
                return float(best.value(states[0]).mean() - got)
            errors = solution.value(states) - oracles.case_study()(states[0])
            return float(np.sqrt(np.mean(errors**2)))

        losses = {
            name: [loss(loop, key) for key in _seeds(quick)]
            for name, loop in _rivals(model, regressor).items()
        }
        ratio = np.mean(losses["itervaml"]) / np.mean(losses["likelihood"])
        losses["paired gain"] = np.subtract(losses["likelihood"], losses["itervaml"])
        measure = "Cart, lost return" if isinstance(base, Cart) else "case study, value RMSE"
        figure = "; ".join(f"{name} {interval(x)}" for name, x in losses.items())
        target = 0.5 if size else 1
        report(
            f"{measure}, {size} distractors, {units} units",
            f"{figure}; ratio {ratio:.2f}",
            str(target),
            ratio <= target,
        )


def pendulum(quick: bool) -> None:
    env, params = gymnax.make("Pendulum-v1")
    game = jaxeis.from_gymnax(env, params, 0.97, actions=3)

    class Logged(jaxeis.Game):
        """Only the observations are logged."""

        discount: float = 0.97
        num_actions = 3

        def sample_state(self, key):
            return jnp.zeros(3)

    @jax.jit
    def log(key):
        """100 episodes of 200 steps, with random torques held for 5 steps."""

        def move(states, actions):
            data = _simulated(key, game, states, actions)
            return data.next_state, data._replace(
                state=jax.vmap(game.features)(states),
                next_state=jax.vmap(game.features)(data.next_state),
            )

        actions = jax.random.randint(key, (40, 100), 0, 3).repeat(5, 0)
        return jax.lax.scan(move, rules.sample(key, game, 100, initial=True), actions)[1]

    judge = jax.jit(
        lambda policy: mean_return(env, params, lambda x, _, k: game.actions[policy(x).argmax()])
    )
    model, grid = NeuralGaussian((32, 32), steps=20), jaxeis.Grid((12, 12, 20))
    for name, loop in _rivals(model, grid).items():
        returns = [
            float(judge(loop.run(key, Logged(), 2 if quick else 40, log(key)).policy))
            for key in _seeds(quick)
        ]
        report(
            f"offline Pendulum, {name}",
            interval(returns),
            "-200" * (name == "itervaml"),
            np.mean(returns) >= -200,
        )


def frugality(quick: bool) -> None:
    game, count = games.CaseStudy(), 512 if quick else 44_000
    model = NeuralGaussian((16,), steps=50, batch_size=256)
    for name, loop in _rivals(model, jaxeis.Grid()).items():
        errors = [
            oracles.case_error(
                loop.run(key, game, 2 if quick else 25, _random(key, game, count)).value
            )
            for key in _seeds(quick)
        ]
        report(
            f"case study from {count:,} transitions, {name}",
            f"sup error {interval(errors)}",
            "0.05" * (name == "itervaml"),
            np.mean(errors) <= 0.05,
        )


def iteration(quick: bool) -> None:
    """One iteration on Cart, with the default networks and steps, beside the same done by hand."""

    @jax.jit
    def plain(model, q, data):
        def value(x):
            return apply(q, x).max(-1)

        def samples(model, x, action, noise):
            mean = x + apply(model[0], jnp.concatenate([x, jax.nn.one_hot(action, 3)], -1))
            return value(mean[:, None] + jnp.exp(model[1]) * noise)

        observed, noise = value(data.next_state), jax.random.normal(KEY, (len(data.action), 8, 2))

        def loss(model, rows):
            return jaxeis.vaml.itervaml_loss(
                samples(model, data.state[rows], data.action[rows], noise[rows, :4]), observed[rows]
            )

        model = by_hand(loss, model, len(observed), 100)
        later = jnp.stack(
            [samples(model, data.state, 0 * data.action + a, noise).mean(1) for a in range(3)], 1
        )
        targets = apply(model[2], data.state) + 0.9 * later
        return model, by_hand(
            lambda q, rows: ((apply(q, data.state[rows]) - targets[rows]) ** 2).mean(),
            q,
            len(observed),
            100,
        )

    loop, times = IterVAML(), []
    weights = (
        (perceptron((5, 64, 64, 2)), jnp.zeros(2), perceptron((2, 64, 64, 3))),
        perceptron((2, 64, 64, 3)),
    )
    for count in (256,) if quick else (10_000, 100_000):
        data = _random(KEY, Cart(), count)
        state = loop.init(KEY, Cart(), data)
        ours, theirs = race(
            lambda s=state: loop.step(KEY, Cart(), s), lambda d=data: plain(*weights, d), repeats=3
        )
        times.append(ours.warm)
        report(
            f"an iteration on {count:,} transitions",
            f"{ours.warm:.2f} s, {ours.warm / theirs.warm:.2f}x a plain loop",
            "1.2x",
            ours.warm <= 1.2 * theirs.warm,
        )
    report(
        "ten times the data",
        f"{times[-1] / times[0]:.1f}x the time",
        "10x",
        times[-1] <= 10 * times[0],
    )


PARTS = [four_rooms, garnet, distractors, pendulum, frugality, iteration]
