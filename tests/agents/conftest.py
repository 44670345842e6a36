import pytest

from tests.support.agents import run_agent


@pytest.fixture(scope="session")
def run(provided, tmp_path_factory):
    """Runs an agent with a new key's settings, and gives its result and the folder that it has worked in."""
    folders = [
        provided("AGENTS", "node_modules/.bin of tests/agents, after `npm install`"),
        provided("NODE", "Node 22").parent,
        provided("AIDER", "Aider's program").parent,
    ]

    def run(agent, settings, **options):
        home = tmp_path_factory.mktemp("home")
        return run_agent(agent, settings, home, folders, **options), home / "project"

    return run
