"""Your own game: how much stock to order when demand is random."""

import jax
import jax.numpy as jnp

import jaxeis


class Inventory(jaxeis.Game):
    capacity: int = 20
    price: float = 4.0
    discount: float = 0.95
    num_actions = 11  # order 0 to 10 units
    noise = jaxeis.Choice([0.1, 0.2, 0.3, 0.2, 0.1, 0.1])  # a demand of 0 to 5

    def step(self, stock, order, demand):
        sold = jnp.minimum(stock + order, demand)
        left = stock + order - sold
        return left, self.price * sold - 2 * order - 3 * (order > 0) - 0.2 * left

    def legal(self, stock):
        return stock + jnp.arange(self.num_actions) <= self.capacity

    def sample_state(self, key):
        return jax.random.randint(key, (), 0, self.capacity + 1)


def main(small=False):
    game = Inventory(capacity=10 if small else 20)
    solution = jaxeis.solve(jax.random.key(0), game)
    print(solution)
    print("orders, by stock:", solution.action(jnp.arange(game.capacity + 1)))


if __name__ == "__main__":
    main()
