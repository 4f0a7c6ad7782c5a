"""Solve a game for many prices in one compiled call, and differentiate through the search."""

import jax
import jax.numpy as jnp

import jaxeis


def main(small=False):
    key = jax.random.key(0)

    def value_and_slope(price):
        game = jaxeis.games.Replacement(price=price)
        solution = jaxeis.EIS().run(key, game, 5 if small else 20)

        def planned(price):  # the price applies to the next two decisions
            search = jaxeis.SparseSampling(depth=2)
            return search(key, game.replace(price=price), solution.value, 4.0).value

        return jax.value_and_grad(planned)(price)

    prices = jnp.linspace(10, 50, 2 if small else 9)
    for row in zip(prices, *jax.jit(jax.vmap(value_and_slope))(prices), strict=True):
        print("price {:.0f}: value {:.2f}, slope {:.2f}".format(*row))


if __name__ == "__main__":
    main()
