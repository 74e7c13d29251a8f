"""Three OpenEnv servers on one port, one for each kind of action. It runs where openenv is installed."""

from fastapi import FastAPI
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, Observation, State, create_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation
from own_openenv import app as guessing


class Move(Action):
    """Walks along the line."""

    by: int


class Place(Observation):
    position: int
    goal: int


class Walk(Environment):
    state = State()

    def reset(self, seed=0, goal=3):
        self.position, self.goal = seed, goal
        return Place(position=seed, goal=goal, metadata={"best": goal - seed})

    def step(self, action):
        if not action.by:
            raise ValueError("Standing still is not allowed.")
        self.position += action.by
        is_there = self.position == self.goal
        return Place(position=self.position, goal=self.goal, reward=1 if is_there else -0.25, done=is_there)


class Shop(MCPEnvironment):
    state = State()

    def __init__(self):
        tools = FastMCP("shop")

        @tools.tool
        def price(item: str) -> int:
            """Looks up a price."""
            return {"apple": 3}[item]

        super().__init__(tools)

    def reset(self, seed=0):
        return Observation()

    def _step_impl(self, action, **_):
        raise NotImplementedError


app = FastAPI()
app.mount("/guessing", guessing)
app.mount("/walk", create_app(Walk, Move, Place))  # It has one session.
app.mount("/shop", create_app(Shop, CallToolAction, CallToolObservation))
