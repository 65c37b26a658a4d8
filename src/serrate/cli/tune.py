from serrate.cli.options import Options, with_data, with_options
from serrate.cli.train import train_or_tune

_SEARCH: Options = {
    "minutes": (float, "--minutes", "How long the search may take; 10 by default."),
    "trials": (int, "--trials", "End after this many trials, if that is sooner."),
}

tune = with_data(with_options("search", _SEARCH, dict, train_or_tune))
tune.__doc__ = "Train with the best settings that a search finds. Those that you give stay fixed."
