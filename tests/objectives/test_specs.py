import json
from pathlib import Path

from serrate.objectives import objective_of
from serrate.objectives.ranking import Ranking
from serrate.serving.stored import StoredModel

RUN = Path(__file__).parents[1] / "stored" / "1" / "run"


def test_a_released_model_is_a_ranker_and_is_fingerprinted_as_the_release_did():
    manifest = json.loads((RUN / "model" / "manifest.json").read_text())
    stored = StoredModel.open(RUN)
    assert "objective" not in manifest["model"]
    assert isinstance(objective_of(stored.spec), Ranking)
    again = StoredModel.of(stored.spec, stored.encoder, stored.weights)
    assert again.fingerprint == "070864af7428c0fe8e4b32f3457e59c3"  # from the released code
