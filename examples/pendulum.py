"""Swing up gymnax's pendulum. Needs the `envs` extra."""

import gymnax
import jax

import jaxeis


def main(small=False):
    key = jax.random.key(0)
    game = jaxeis.from_gymnax(*gymnax.make("Pendulum-v1"), discount=0.9 if small else 0.99)
    solution = jaxeis.solve(key, game, budget=4e5 if small else 2e6)
    outcome = jaxeis.play(key, game, solution, steps=200, discounted=False)
    print(f"return {outcome.mean:.0f} ± {outcome.standard_error:.0f}")


if __name__ == "__main__":
    main()
