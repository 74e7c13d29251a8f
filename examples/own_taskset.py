"""A task set for the package verifiers (`pip install 'etude[verifiers]'`). It is found as a module, on Python's path.

export PYTHONPATH=examples
etude eval MODEL task.name=verifiers task.taskset=own_taskset
"""

import verifiers.v1 as vf

__all__ = ["Doubling"]


class Data(vf.TaskData):
    answer: str


class Double(vf.Task[Data]):
    @vf.reward
    async def exact(self, trace: vf.Trace) -> float:
        return float(trace.last_reply.strip() == self.data.answer)


class Doubling(vf.Taskset[Double, vf.TasksetConfig]):
    def load(self) -> list[Double]:
        rows = (Data(prompt=f"Double {number}. Give only the number.", answer=str(2 * number)) for number in range(100))
        return [Double(row, self.config.task) for row in rows]
