"""An OpenEnv server. Start it where openenv is installed, with `uvicorn own_openenv:app --port 8000`. Then:

etude eval MODEL task.name=openenv task.url=http://127.0.0.1:8000
"""

from openenv.core.env_server import Action, Environment, Observation, State, create_app


class Guess(Action):
    message: str


class Hint(Observation):
    text: str


class Guessing(Environment):
    SUPPORTS_CONCURRENT_SESSIONS, state = True, State()

    def reset(self, seed: int = 0) -> Hint:
        self.secret = str(seed * 7 % 10)
        return Hint(text="Guess my digit.")

    def step(self, action: Guess) -> Hint:
        is_found = action.message == self.secret
        return Hint(text="Higher." if action.message < self.secret else "Lower.", reward=is_found, done=is_found)


app = create_app(Guessing, Guess, Hint, max_concurrent_envs=4)
