"""EIS steps inside your own jitted loop, here with a discount that rises as it trains."""

import jax
import jax.numpy as jnp

import jaxeis


def main(small=False):
    game, eis = jaxeis.games.CaseStudy(), jaxeis.EIS(regressor=jaxeis.Grid(cells=16))

    @jax.jit
    def train(key, discounts):
        def iteration(state, inputs):
            key, discount = inputs
            state, info = eis.step(key, game.replace(discount=discount), state)
            return state, info["change"]

        first, rest = jax.random.split(key)
        keys = jax.random.split(rest, len(discounts))
        return jax.lax.scan(iteration, eis.init(first, game), (keys, discounts))

    discounts = jnp.minimum(jnp.linspace(0.5, 1.5, 10 if small else 60), game.discount)
    state, changes = train(jax.random.key(0), discounts)
    print("last change:", changes[-1])
    print(eis.solution(jax.random.key(1), game, state))


if __name__ == "__main__":
    main()
