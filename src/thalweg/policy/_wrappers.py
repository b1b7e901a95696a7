"""The paper's rules for its two environments. Importing this needs Gymnasium."""

from typing import Any

import gymnasium
import numpy as np


class IdleFirst(gymnasium.Wrapper):
    """Takes one unscored step with the engines off after each reset."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Reset, and fall for a step."""
        self.env.reset(seed=seed, options=options)
        observation, _, _, _, info = self.env.step(0)
        return observation, info


class SpeedAndCoverage(gymnasium.Wrapper):
    """Adds the car's true speed to the pixels, and rewards 1 for each percent of the track."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        speed = gymnasium.spaces.Box(0, np.inf, (), np.float64)
        self.observation_space = gymnasium.spaces.Dict(image=env.observation_space, speed=speed)
        self._race, self._paid = env.unwrapped, 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """Reset. The tiles under the car are rewarded with the first step."""
        image, info = self.env.reset(seed=seed, options=options)
        self._paid = 0
        return self._observe(image), info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Take a step, with the percentage of the track that it newly visited as the reward."""
        image, _, terminated, truncated, info = self.env.step(action)
        new, self._paid = self._race.tile_visited_count - self._paid, self._race.tile_visited_count
        return self._observe(image), 100 * new / len(self._race.track), terminated, truncated, info

    def _observe(self, image: Any) -> dict[str, Any]:
        return {"image": image, "speed": float(np.hypot(*self._race.car.hull.linearVelocity))}
