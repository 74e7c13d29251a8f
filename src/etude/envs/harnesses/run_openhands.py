"""Starts OpenHands' default agent on the prompt in standard input. It runs in the sandbox, in OpenHands' own Python."""

import os
import sys
from pathlib import Path


def main() -> None:
    from openhands.sdk import LLM, Conversation
    from openhands.tools.preset.default import get_default_agent

    # The episode's own limits end it. A request that timed out and was sent again would only lose its place.
    llm = LLM(
        model=f"openai/{os.environ['OPENAI_MODEL']}",
        base_url=os.environ["OPENAI_BASE_URL"],
        api_key=os.environ["OPENAI_API_KEY"],
        timeout=86_400,
        num_retries=0,
    )
    agent = get_default_agent(llm, cli_mode=True)
    if quiet_seconds := os.environ.get("QUIET_SECONDS"):
        terminal = next(tool for tool in agent.tools if tool.name == "terminal")
        terminal.params["no_change_timeout_seconds"] = int(quiet_seconds)
    conversation = Conversation(agent, workspace=Path.cwd(), visualizer=None)
    conversation.send_message(sys.stdin.read())
    conversation.run()


if __name__ == "__main__":
    main()
