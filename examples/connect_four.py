"""Learn pgx's Connect Four by self-play. Needs the `envs` extra."""

import jax
import pgx

import jaxeis


def main(small=False):
    key, game = jax.random.key(0), jaxeis.from_pgx(pgx.make("connect_four"))
    search = jaxeis.GumbelMCTS(4 if small else 24)
    eis = jaxeis.EIS(
        search,
        jaxeis.Neural(hidden=(128, 128), steps=32, batch_size=256),
        jaxeis.BoltzmannPlay(64 if small else 2048, stride=2, temperature=1.5),
        replay=32,
    )
    solution = eis.run(key, game, 2 if small else 300)
    learned = jaxeis.Planner(search, solution.value, solution.policy)
    outcome = jaxeis.play(key, game, learned, None if small else search)
    print(f"against an untrained rival: {outcome.mean:+.2f} ± {outcome.standard_error:.2f}")


if __name__ == "__main__":
    main()
