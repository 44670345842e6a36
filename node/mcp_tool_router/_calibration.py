"""Puts any embedding model's cosines on MiniLM's scale, for which the thresholds were tuned.

Unrelated texts have a cosine near 0.05 under MiniLM, and near 0.78 under e5. A catalog cannot show which is
the case, as its tools may all be alike, so a fixed set of unrelated tools is embedded with it.
"""

from math import cbrt, sqrt

import numpy as np

from mcp_tool_router._vectors import Vectors

REFERENCE_TOOLS = {
    "get forecast": "Returns the weather for a city.",
    "track shipment": "Looks up a delivery by its number.",
    "create event": "Adds an appointment to the calendar.",
    "translate": "Converts text from one language to another.",
    "search recipes": "Finds dishes by their ingredients.",
    "list pipeline runs": "Shows the results of continuous integration.",
    "get quote": "Returns the price of a stock.",
    "start playback": "Streams a track from the music library.",
    "search flights": "Lists airline fares between two airports.",
    "set light": "Changes the brightness of a smart bulb.",
    "get scores": "Returns the results of football games.",
    "check interactions": "Warns of drugs that conflict.",
    "create invoice": "Issues a request for payment to a customer.",
    "resize image": "Scales a picture to a given width.",
    "reset password": "Sends a user a link to recover an account.",
    "calculate": "Evaluates a mathematical expression.",
}

# These are the mean and the standard deviation of the cosines between the reference tools, under MiniLM.
MINILM_MEAN = 0.087
MINILM_SPREAD = 0.092
MINILM_UNRELATED = 0.054  # This is the mean cosine of a question with them.
TOLERANCE = 0.03
# Outside this range, an embedder sorts texts into a few bins, and its cosines are taken as they are.
TRAINED_SPREAD = (0.002, 0.15)


class Calibration:
    def __init__(self, references: Vectors) -> None:
        cosines = (references @ references.T)[~np.eye(len(references), dtype=bool)]
        mean, spread = float(cosines.mean()), float(cosines.std())
        self._centre = references.mean(axis=0)
        is_trained = TRAINED_SPREAD[0] < spread < TRAINED_SPREAD[1] and mean < 1
        is_like_minilm = abs(mean - MINILM_MEAN) + abs(spread - MINILM_SPREAD) < TOLERANCE
        self._is_needed = is_trained and not is_like_minilm
        self.scale = 1.0
        if self._is_needed:
            # A narrow spread and a high mean both call for a stretch. The roots were fitted to four models.
            self.scale = sqrt(MINILM_SPREAD / spread) * cbrt((1 - MINILM_MEAN) / (1 - mean))

    def apply(self, questions: Vectors, cosines: Vectors) -> Vectors:
        """Returns the cosines as MiniLM would have them. They have a row for each question."""
        if not self._is_needed:
            return cosines
        unrelated = (questions @ self._centre)[:, None]
        calibrated: Vectors = (cosines - unrelated) * self.scale + MINILM_UNRELATED
        return calibrated
